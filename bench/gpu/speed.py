"""Each GPU back end beside its peers, on random weights and logits. Prints Markdown.

The work is in bf16, or in fp16 on a GPU that has no bf16.

python bench/gpu/speed.py [sampling] [loss] [generate] [rl_step] [compiled_peer]
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import pairwise, product
from statistics import median
from typing import Any
from unittest import mock

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from torch.nn import functional

import normfast
from normfast.decoding.graph import Graphed
from normfast.devices import choose_device, has_bf16
from normfast.ops import backend

Work = Callable[[], object]


@dataclass(frozen=True)
class Sizes:
    vocab: int = 128_256
    sampled_rows: tuple[int, ...] = (1, 32, 256)
    loss_rows: int = 8192
    layers: int = 16  # with this width and vocabulary, 1.2 billion parameters
    width: int = 2048
    head_dim: int = 64
    new_tokens: int = 64
    prompts: tuple[int, ...] = (1, 32)
    positions: tuple[int, ...] = (128, 4096)
    calls: int = 20  # in one graph, so that its own launch counts for little
    rounds: int = 7
    model_rounds: int = 3


def seconds(work: Work, rounds: int, calls: int = 1, warm_ups: int = 2) -> float:
    """The median time of a call, to the end of its work on the device."""
    times = []
    for _ in range(warm_ups + rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return median(times[warm_ups:]) / calls


def graph_seconds(work: Callable[[], Tensor], sizes: Sizes) -> float:
    graph = Graphed(lambda: [work() for _ in range(sizes.calls)][-1], choose_device())
    each = seconds(graph, sizes.rounds, 3) / sizes.calls
    if not graph.captured:
        raise RuntimeError("it cannot be captured in a graph")
    return each


def half() -> torch.dtype:
    return torch.bfloat16 if has_bf16(choose_device()) else torch.float16


def under(measure: Callable[[], float], **environment: str) -> Callable[[], float]:
    def changed() -> float:
        with mock.patch.dict(os.environ, environment):
            return measure()

    return changed


def on_each_backend(label: str, measure: Callable[[], float]) -> dict[str, Callable[[], float]]:
    names = backend.candidates(choose_device())
    return {f"normfast ({name}){label}": under(measure, NORMFAST_BACKEND=name) for name in names}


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
        logits = (3 * torch.randn(count, sizes.vocab, device=choose_device())).to(half())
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
    logits = torch.randn(shape, dtype=half(), device=device)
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


def llama(sizes: Sizes, dtype: torch.dtype) -> Any:
    heads = sizes.width // sizes.head_dim
    config = hf.LlamaConfig(
        vocab_size=sizes.vocab,
        hidden_size=sizes.width,
        intermediate_size=4 * sizes.width,
        num_hidden_layers=sizes.layers,
        num_attention_heads=heads,
        num_key_value_heads=max(1, heads // 4),
        max_position_embeddings=max(sizes.positions) + sizes.new_tokens,
        tie_word_embeddings=True,
    )
    with choose_device():
        return hf.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def workloads(sizes: Sizes) -> Iterator[tuple[str, dict[str, Any]]]:
    for count, length in product(sizes.prompts, sizes.positions):
        ids = torch.randint(sizes.vocab, (count, length), device=choose_device())
        arguments = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "pad_token_id": 0}
        arguments |= {"do_sample": True, "top_k": 50, "top_p": 0.9, "eos_token_id": None}
        name = f"generate, Llama, {count} × {length:,} + {sizes.new_tokens}"
        yield name, arguments | {"max_new_tokens": sizes.new_tokens}


def timed_generate(
    model: Any, sizes: Sizes, arguments: dict[str, Any], prepare: Callable[[Any], Any]
) -> float:
    work = partial(prepare(model).generate, **arguments)
    return seconds(work, sizes.model_rounds, warm_ups=1)


def generate(sizes: Sizes) -> Iterator[str]:
    model = llama(sizes, half())
    frozen = partial(normfast.patch, frozen=True, cache_bytes=0)  # so it still reads each prompt
    for name, arguments in workloads(sizes):
        timed = partial(timed_generate, model, sizes, arguments)
        entries = on_each_backend("", partial(timed, normfast.patch))
        kept = under(partial(timed, frozen), NORMFAST_CUDA_GRAPHS="keep")
        entries["normfast, frozen with kept graphs"] = kept
        entries["transformers"] = partial(timed, normfast.unpatch)
        yield from rows(name, entries)


def compiled_peer(sizes: Sizes, prepares_only: bool = False) -> Iterator[str]:
    """transformers compiles its step when it has a static cache. The compiling is not timed."""
    model = llama(sizes, half())
    for name, arguments in workloads(sizes):
        static = arguments | {"cache_implementation": "static"}
        if prepares_only:
            model.generate(**static)
            continue
        entries = {
            "normfast": partial(timed_generate, model, sizes, arguments, normfast.patch),
            "transformers, compiled": partial(
                timed_generate, model, sizes, static, normfast.unpatch
            ),
        }
        yield from rows(name, entries)


def rl_step(sizes: Sizes) -> Iterator[str]:
    """A GRPO step with LoRA, from one call of the reward to the next."""
    vocab = {f"<{index}>": index for index in range(sizes.vocab)}
    words = Tokenizer(models.WordLevel(vocab, unk_token="<0>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<2>")
    ids = torch.randint(3, sizes.vocab, (8, min(sizes.positions))).tolist()

    def measure() -> float:
        calls = []

        def reward(completions: list[str], **_: Any) -> list[float]:
            calls.append(time.perf_counter())
            return [text.count("7") / 100 for text in completions]

        with tempfile.TemporaryDirectory() as folder:
            normfast.train(
                llama(sizes, torch.float32),
                tokenizer=tokenizer,
                prompts=tokenizer.batch_decode(ids),
                reward=reward,
                objective="grpo",
                trainable="lora",
                precision="bf16" if half() == torch.bfloat16 else "fp16",
                steps=2 + sizes.model_rounds,
                prompts_per_step=4,
                samples_per_prompt=8,
                max_new_tokens=sizes.new_tokens,
                stop=None,
                eval_samples=0,
                output_dir=folder,
                progress=False,
            )
        return median(b - a for a, b in pairwise(calls[-1 - sizes.model_rounds :]))

    work = f"GRPO step, Llama with LoRA, 4 × 8 × ({len(ids[0])} + {sizes.new_tokens})"
    kept = under(measure, NORMFAST_CUDA_GRAPHS="keep")
    yield from rows(work, {"normfast": measure, "normfast, with kept graphs": kept})


PARTS = {part.__name__: part for part in (sampling, loss, generate, rl_step, compiled_peer)}

if __name__ == "__main__":
    torch.manual_seed(0)
    parts = PARTS | {"compile_peer": partial(compiled_peer, prepares_only=True)}
    for name in sys.argv[1:] or PARTS:
        for line in parts[name](Sizes()):
            print(line, flush=True)
