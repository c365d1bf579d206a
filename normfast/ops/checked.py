"""A GPU's back ends as one, which checks each kernel's first use against the reference.

An op is checked again for each dtype, shape of model and choice of settings that takes another
path through its kernel.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from normfast.ops import comparisons
from normfast.ops.filters import Filters
from normfast.ops.first_use import Fallbacks
from normfast.ops.fused import SPAN_KEYS, has_attention_kernel
from normfast.ops.reference import Reference, Scoring


def _logits_path(logits: Tensor) -> Hashable:
    return logits.dtype, logits.shape[1:], logits.stride(-1) == 1


def _filters_path(filters: Filters) -> Hashable:
    temperature, top_k, top_p, min_p = filters.shared
    return filters.per_row is None, temperature > 0, top_k > 0, top_p < 1, min_p > 0


def _attention_path(queries: Tensor, keys: Tensor, slots: Tensor, scoring: Scoring) -> Hashable:
    settings = scoring.window, scoring.softcap, scoring.bias is None
    return keys.dtype, queries.shape[1:], keys.shape[1], slots.shape[1] > SPAN_KEYS, settings


class Checked(Reference):
    """Runs each op on the best of `backends` that has not failed. `load` gives one by its name."""

    def __init__(self, backends: Fallbacks, load: Callable[[str], Reference]) -> None:
        self._backends, self._load = backends, load

    @property
    def name(self) -> str:  # type: ignore[override]
        return self._backends.current

    def _run(self, compare: Callable[..., Any], path: Hashable, *arguments: Any) -> Any:
        op = compare.__name__
        return self._backends.run(
            (op, path),
            lambda name: getattr(self._load(name), op)(*arguments),
            lambda name: compare(self._load(name), *arguments),
        )

    def sample(
        self, logits: Tensor, filters: Filters, seeds: Tensor, step: int | Tensor, logprobs: bool
    ) -> Any:
        path = _logits_path(logits), _filters_path(filters), isinstance(step, int), logprobs
        return self._run(comparisons.sample, path, logits, filters, seeds, step, logprobs)

    def filter_logits(self, logits: Tensor, filters: Filters, at_least: int) -> Any:
        path = _logits_path(logits), _filters_path(filters), at_least > 1
        return self._run(comparisons.filter_logits, path, logits, filters, at_least)

    def beam_step(
        self, logits: Tensor, beam_scores: Tensor, count: int, normalize: bool, banned: Tensor
    ) -> Any:
        path = _logits_path(logits), count, normalize, len(banned)
        return self._run(comparisons.beam_step, path, logits, beam_scores, count, normalize, banned)

    def cross_entropy(self, logits: Tensor, targets: Tensor, temperature: float) -> Any:
        inputs = logits, targets, temperature
        return self._run(comparisons.cross_entropy, _logits_path(logits), *inputs)

    def cross_entropy_backward(
        self,
        logits: Tensor,
        targets: Tensor,
        normalizers: Tensor,
        scales: Tensor,
        temperature: float,
        out: Tensor | None = None,
    ) -> Any:
        path = _logits_path(logits), out is None
        inputs = logits, targets, normalizers, scales, temperature, out
        return self._run(comparisons.cross_entropy_backward, path, *inputs)

    def cross_entropy_into_grad(
        self, logits: Tensor, targets: Tensor, scales: Tensor, temperature: float
    ) -> Any:
        inputs = logits, targets, scales, temperature
        return self._run(comparisons.cross_entropy_into_grad, _logits_path(logits), *inputs)

    def cross_entropy_and_entropy(
        self,
        logits: Tensor,
        targets: Tensor,
        temperature: float,
        softcap: float,
        scales: Tensor | None = None,
    ) -> Any:
        path = _logits_path(logits), softcap > 0, scales is None
        inputs = logits, targets, temperature, softcap, scales
        return self._run(comparisons.cross_entropy_and_entropy, path, *inputs)

    def attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        slots: Tensor,
        lengths: Tensor,
        scoring: Scoring,
    ) -> Any:
        inputs = queries, keys, values, slots, lengths, scoring
        if not has_attention_kernel(keys, values):
            return super().attention(*inputs)
        path = _attention_path(queries, keys, slots, scoring)
        return self._run(comparisons.attention, path, *inputs)

    def prefers_span_attention(self, dtype: torch.dtype, most: int) -> bool:
        return self._load(self.name).prefers_span_attention(dtype, most)

    def span_attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        slots: Tensor,
        lengths: Tensor,
        counts: Tensor,
        scoring: Scoring,
        most: int | None = None,
    ) -> Any:
        inputs = queries, keys, values, slots, lengths, counts, scoring, most
        if not has_attention_kernel(keys, values) or scoring.bias is not None:
            return super().span_attention(*inputs)
        path = _attention_path(queries, keys, slots, scoring)
        return self._run(comparisons.span_attention, path, *inputs)
