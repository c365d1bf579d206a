"""The workloads of `sample`, `filter_logits` and `beam_step`, on a model's real logits."""

from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from normfast.benchmarks import peers
from normfast.benchmarks.subject import Subject
from normfast.benchmarks.timing import Entry, Workload, Workloads
from normfast.ops.beam_step import beam_step
from normfast.ops.sample import filter_logits, sample

_ROWS, _BEAMS = 64, (4, 8)
_FILTERS: dict[str, tuple[dict[str, Any], Any]] = {
    "top-k 50": ({"top_k": 50}, partial(TopKLogitsWarper(50), None)),
    "top-p 0.95": ({"top_p": 0.95}, partial(TopPLogitsWarper(0.95), None)),
}


def _batches(subject: Subject, rows: int) -> Callable[[], tuple[Tensor]]:
    """Return a function that gives freshly written rows of logits, as a model's head would."""
    logits = subject.head.logits
    source, buffer = cycle(logits.split(rows)), torch.empty_like(logits[:rows])
    return lambda: (buffer.copy_(next(source)),)


def _sample(subject: Subject, name: str, rows: int, threads: int | None = None) -> Workload:
    (settings, warp), batches = _FILTERS[name], partial(_batches, subject, rows)
    entries = {"normfast": Entry(partial(sample, **settings), batches())}
    if threads is None:
        entries["transformers"] = Entry(lambda x: warp(x).softmax(-1).multinomial(1), batches())
    elif "llama.cpp" in peers.installed():
        sampler, batch = peers.LlamaSampler(settings), batches()
        entries["llama.cpp"] = Entry(sampler.sample, lambda: sampler.lay_out(*batch()))
    kept = warp(subject.head.logits[:rows]).isfinite()
    return Workload(
        entries,
        lambda tokens: bool(kept.gather(1, tokens.view(rows, 1)).all()),
        {"a bare read": Entry(lambda x: x.amax(-1), batches())},
        threads,
    )


def _filter(subject: Subject, name: str) -> Workload:
    (settings, warp), batches = _FILTERS[name], partial(_batches, subject, _ROWS)
    first = subject.head.logits[:_ROWS]
    kept, odds = warp(first).isfinite(), first.softmax(-1)
    return Workload(
        {
            "normfast": Entry(partial(filter_logits, **settings), batches()),
            "transformers": Entry(warp, batches()),
        },
        # transformers adds the mass up in fp32, so a few of the least likely tokens may differ.
        lambda out: bool((odds * (out.isfinite() != kept)).sum(-1).max() < 1e-4),
        {"a copy": Entry(torch.clone, batches())},
    )


def _beam_step(subject: Subject) -> Workload:
    scores, count = -5 * torch.rand(_BEAMS), 2 * _BEAMS[1]
    batches = partial(_batches, subject, scores.numel())

    def ours(logits: Tensor) -> Tensor:
        return beam_step(logits.unflatten(0, _BEAMS), scores, count)[0]

    def eager(logits: Tensor) -> Tensor:
        totals = logits.log_softmax(-1).view(*_BEAMS, -1) + scores[..., None]
        return totals.flatten(1).topk(count).values

    expected = eager(*batches()())
    return Workload(
        {"normfast": Entry(ours, batches()), "torch": Entry(eager, batches())},
        partial(torch.allclose, expected, atol=1e-4),
        {"a bare read": Entry(lambda x: x.amax(-1), batches())},
    )


def workloads(subject: Subject) -> Workloads:
    for name in _FILTERS:
        yield f"sample, {name}, {_ROWS} rows", partial(_sample, subject, name, _ROWS)
        yield f"sample, {name}, 1 row", partial(_sample, subject, name, 1)
        yield f"sample, {name}, {_ROWS} rows, 1 thread", partial(_sample, subject, name, _ROWS, 1)
        yield f"filter_logits, {name}, {_ROWS} rows", partial(_filter, subject, name)
    yield "beam_step, {} × {} beams".format(*_BEAMS), partial(_beam_step, subject)
