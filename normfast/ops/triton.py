"""The Triton back end: grids and scratch memory for the programs in kernels/."""

import functools
import importlib
from typing import Any

import torch
import triton
from torch import Tensor

from normfast.ops.filters import NO_FILTERS, Filters
from normfast.ops.fused import MOST_SPANS, Entropy, Fused, span_results
from normfast.ops.reference import CHUNK, Scoring

ranking, sample, beam_step, cross_entropy, attention = (
    importlib.import_module(f"normfast._kernels.{name}")
    for name in ("ranking", "sample", "beam_step", "cross_entropy", "attention")
)

# These suit real vocabularies. A tiny one uses them too, so the tests run the code that users do.
_TILE = 16  # chunks that a ranking program reads at once
_BLOCK = 8192  # logits that the loss reads at once
_QUERIES = 16  # that share a tile of keys, which is the fewest that a product takes

# The arguments that must all be multiples of 16 for a kernel to use vector loads and stores.
_LAYOUT = {"logits", "row_stride", "vocab", "out", "grad", "grad_stride", "keys", "values", "dim"}
_LAYOUT |= {"hidden", "update", "weight", "gate", "up", "q", "k", "v", "kv_stride", "head_stride"}


@functools.cache
def _specialized(kernel: Any, aligned: bool) -> Any:
    names = {"col_stride", *(_LAYOUT if aligned else ())}
    names |= set(filter(str.isupper, kernel.arg_names))  # the compile-time constants
    return triton.jit(kernel.fn, do_not_specialize=[x for x in kernel.arg_names if x not in names])


def _variant(kernel: Any, arguments: tuple[Any, ...]) -> Any:
    """Return the variant of `kernel` for a wholly aligned layout, or the one for any layout.

    Left to itself, Triton compiles again for every mix of its arguments' alignments, and the
    sampler takes seconds to compile.
    """
    layout = (x for name, x in zip(kernel.arg_names, arguments, strict=False) if name in _LAYOUT)
    numbers = (x.data_ptr() if isinstance(x, Tensor) else x or 0 for x in layout)
    return _specialized(kernel, not any(x % 16 for x in numbers))


def launch(kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
    if programs:
        with torch.cuda.device(arguments[0].get_device()):
            _variant(kernel, arguments)[(programs,)](*arguments, **options)


class _Rows:
    """[R, V] logits with their chunks summarised. Every ranking program starts with these."""

    def __init__(self, logits: Tensor, filters: Filters) -> None:
        self._rows, vocab = logits.shape
        chunks = triton.cdiv(vocab, CHUNK)
        self._tiles = triton.cdiv(chunks, _TILE)
        scratch = logits.new_empty(self._rows, 4, chunks, dtype=torch.float32)
        self._common = (logits, *logits.stride(), vocab, scratch, filters.per_row, *filters.shared)
        self.by_tile(ranking.summarize)

    def by_tile(self, kernel: Any, *arguments: Any) -> None:
        programs = self._rows * self._tiles
        launch(kernel, programs, *self._common, *arguments, TILE=_TILE, num_warps=8)

    def by_row(self, kernel: Any, *arguments: Any) -> None:
        launch(kernel, self._rows, *self._common, *arguments, TILE=_TILE, num_warps=16)


class Triton(Fused):
    name = "triton"

    def _sample(
        self,
        logits: Tensor,
        filters: Filters,
        seeds: Tensor,
        step: int | Tensor,
        tokens: Tensor,
        logprobs: Tensor | None,
    ) -> None:
        steps = (step, None) if isinstance(step, int) else (0, step)
        _Rows(logits, filters).by_row(sample.draw, seeds, *steps, tokens, logprobs)

    def _filter(self, logits: Tensor, filters: Filters, at_least: int, out: Tensor) -> None:
        rows, edges = _Rows(logits, filters), logits.new_empty(len(logits), dtype=torch.float32)
        last_ids = torch.empty_like(edges, dtype=torch.int32)
        rows.by_row(sample.find_cutoff, at_least, edges, last_ids)
        rows.by_tile(sample.mask, edges, last_ids, out, torch.finfo(out.dtype).max)

    def _beam_step(
        self,
        logits: Tensor,
        beam_scores: Tensor,
        normalize: bool,
        banned: Tensor,
        offers: int,
        out: tuple[Tensor, Tensor, Tensor],
    ) -> None:
        scores = logits.new_empty(len(logits), offers, dtype=torch.float64)
        tokens = torch.empty_like(scores, dtype=torch.int32)
        bans = (banned if len(banned) else None, len(banned))
        rows = _Rows(logits, NO_FILTERS)
        rows.by_row(beam_step.offer, beam_scores, int(normalize), *bans, offers, scores, tokens)
        (prompts, count), total = out[0].shape, beam_scores.shape[1] * offers
        programs = prompts * triton.cdiv(total, 64)
        launch(beam_step.merge, programs, scores, tokens, offers, total, count, *out, BLOCK=64)

    def _loss(
        self,
        logits: Tensor,
        targets: Tensor,
        temperature: float,
        normalizers: Tensor,
        losses: Tensor | None,
        scales: Tensor | None,
        grad: Tensor | None,
        entropy: Entropy | None = None,
    ) -> None:
        launch(
            cross_entropy.cross_entropy,
            len(logits),
            *(logits, *logits.stride(), logits.shape[1]),
            *(targets, float(temperature), normalizers, losses, scales, grad),
            0 if grad is None else grad.stride(0),
            *(entropy or (None, None, None)),
            BLOCK=_BLOCK,
            num_warps=16,
        )

    def _attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        slots: Tensor,
        lengths: Tensor,
        scoring: Scoring,
        out: Tensor,
        counts: Tensor | None,
        most: int,
    ) -> None:
        (tokens, heads, dim), (rows, capacity), kv_heads = queries.shape, slots.shape, keys.shape[1]
        tiles, parts = (
            triton.cdiv(most * heads // kv_heads, _QUERIES),
            span_results(queries, capacity),
        )
        spans, width = parts.shape[2], max(16, triton.next_power_of_2(dim))
        launch(
            *(attention.attention, rows * spans * kv_heads * tiles, queries, keys, values, slots),
            *(lengths, counts, None if counts is None else counts.cumsum(0), scoring.bias, out),
            *(parts, heads, kv_heads, dim, capacity, tiles, spans, scoring.window or capacity),
            *(float(scoring.scale), float(scoring.softcap or 0)),
            DIM=width,
            PIECE=min(width, 64),
            QUERIES=_QUERIES,
            SLOTS=32,
            num_warps=4 if width <= 64 else 8,
            IS_HALF=keys.dtype != torch.float32,
        )
        if spans > 1:
            merging = attention.merge_spans, tokens * heads, parts, out, dim, spans
            launch(*merging, DIM=width, SPANS=MOST_SPANS)
