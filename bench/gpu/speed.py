"""Each GPU back end beside its peers, in bf16, on random weights and logits. Prints Markdown.

python bench/gpu/speed.py [sampling] [loss] [generate]
"""

import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from statistics import median

import torch
import transformers as hf
from torch import Tensor
from torch.nn import functional

import normfast
from normfast.decoding.graph import Graphed
from normfast.devices import choose_device
from normfast.ops import backend

Work = Callable[[], object]


@dataclass(frozen=True)
class Sizes:
    vocab: int = 128_256
    sampled_rows: tuple[int, ...] = (1, 32, 256)
    loss_rows: int = 8192
    layers: int = 12
    width: int = 768
    new_tokens: int = 40
    prompts: tuple[int, ...] = (1, 32)
    calls: int = 20  # in one graph, so that its own launch counts for little
    rounds: int = 7


def seconds(work: Work, rounds: int, calls: int = 1) -> float:
    """The median time of a call, to the end of its work on the device."""
    times = []
    for _ in range(2 + rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return median(times[2:]) / calls


def graph_seconds(work: Callable[[], Tensor], sizes: Sizes) -> float:
    graph = Graphed(lambda: [work() for _ in range(sizes.calls)][-1], choose_device())
    each = seconds(graph, sizes.rounds, 3) / sizes.calls
    if not graph.captured:
        raise RuntimeError("it cannot be captured in a graph")
    return each


def on_each_backend(label: str, measure: Callable[[], float]) -> dict[str, Callable[[], float]]:
    def forced(name: str) -> float:
        os.environ["NORMFAST_BACKEND"] = name
        try:
            return measure()
        finally:
            del os.environ["NORMFAST_BACKEND"]

    names = backend.candidates(choose_device())
    return {f"normfast ({name}){label}": partial(forced, name) for name in names}


def rows(work: str, entries: dict[str, Callable[[], float]]) -> Iterator[str]:
    """A line for each entry, with its time over the first one's. A failure costs only its line."""
    first = None
    for entry, measure in entries.items():
        try:
            taken = measure()
        except Exception as error:
            yield f"| {work} | {entry} | failed: {backend.first_line(error)} | |"
        else:
            first = first or taken
            yield f"| {work} | {entry} | {1e6 * taken:,.1f} µs | {taken / first:.2f}× |"


def sampling(sizes: Sizes) -> Iterator[str]:
    warpers = hf.LogitsProcessorList([hf.TopKLogitsWarper(50), hf.TopPLogitsWarper(0.9)])

    def theirs(logits: Tensor) -> Tensor:
        return torch.multinomial(warpers(None, logits.float()).softmax(-1), 1)

    def graphed(function: Callable[..., Tensor], *arguments: object) -> Callable[[], float]:
        return partial(graph_seconds, partial(function, *arguments), sizes)

    for count in sizes.sampled_rows:
        logits = (3 * torch.randn(count, sizes.vocab, device=choose_device())).bfloat16()
        seeds = torch.arange(count, device=logits.device)
        ours = partial(normfast.sample, top_k=50, top_p=0.9, seeds=seeds)
        entries = on_each_backend("", graphed(ours, logits))
        entries["transformers"] = graphed(theirs, logits)
        entries["a bare read, amax"] = graphed(torch.amax, logits, -1)
        if find_spec("flashinfer"):  # it reads the generator's state on the host, so it is eager
            from flashinfer.sampling import top_k_top_p_sampling_from_logits as peer

            work = partial(peer, logits, 50, 0.9)
            entries["FlashInfer, no graph"] = partial(seconds, work, sizes.rounds, sizes.calls)
        yield from rows(f"top-k 50, top-p 0.9, {count} × {sizes.vocab:,}, in a graph", entries)


def loss(sizes: Sizes) -> Iterator[str]:
    device, shape = choose_device(), (sizes.loss_rows, sizes.vocab)
    logits = torch.randn(shape, dtype=torch.bfloat16, device=device)
    targets = torch.randint(sizes.vocab, shape[:1], device=device)
    weights = torch.randn(shape[:1], device=device)

    def weighted(unweighted: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda x, targets, weights: (unweighted(x, targets) * weights).mean()

    def both_passes(function: Callable[..., Tensor]) -> Callable[[], float]:
        def work() -> None:
            leaf = logits.detach().requires_grad_()
            torch.autograd.grad(function(leaf, targets, weights), leaf)

        return partial(seconds, work, sizes.rounds, 3)

    eager = weighted(lambda x, y: functional.cross_entropy(x.float(), y, reduction="none"))
    entries = on_each_backend("", both_passes(normfast.scaled_cross_entropy))
    # The loss reads twice and writes once, so this line's ratio is its share of a copy's bandwidth.
    entries["1.5 copies"] = lambda: 1.5 * seconds(logits.clone, sizes.rounds, 3)
    entries["eager torch"] = both_passes(eager)
    entries["torch.compile"] = both_passes(torch.compile(eager))
    inplace = partial(normfast.scaled_cross_entropy, inplace=True)
    entries |= on_each_backend(", in place", both_passes(inplace))
    if find_spec("liger_kernel"):
        from liger_kernel.transformers import LigerCrossEntropyLoss

        entries["Liger"] = both_passes(weighted(LigerCrossEntropyLoss(reduction="none")))
    yield from rows(f"loss, forward and backward, {shape[0]:,} × {shape[1]:,}", entries)


def generate(sizes: Sizes) -> Iterator[str]:
    vocab = min(sizes.vocab, 50_257)
    config = hf.GPT2Config(vocab_size=vocab, n_layer=sizes.layers, n_embd=sizes.width)
    model = hf.GPT2LMHeadModel(config).to(choose_device(), torch.bfloat16).eval()
    for count in sizes.prompts:
        ids = torch.randint(vocab, (count, 24), device=model.device)
        arguments = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "pad_token_id": 0}
        arguments |= {"do_sample": True, "top_p": 0.95, "top_k": 0}
        arguments |= dict.fromkeys(["min_new_tokens", "max_new_tokens"], sizes.new_tokens)
        ours, theirs = partial(normfast.generate, model), model.generate
        entries = on_each_backend("", partial(seconds, partial(ours, **arguments), sizes.rounds))
        entries["transformers"] = partial(seconds, partial(theirs, **arguments), sizes.rounds)
        yield from rows(f"generate, GPT-2's shape, top-p 0.95, {count} prompts", entries)


PARTS = {part.__name__: part for part in (sampling, loss, generate)}

if __name__ == "__main__":
    torch.manual_seed(0)
    for name in sys.argv[1:] or PARTS:
        for line in PARTS[name](Sizes()):
            print(line, flush=True)
