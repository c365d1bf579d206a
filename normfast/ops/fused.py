"""What the fused back ends share: dense arguments, fresh outputs, and errors for bad rows.

A subclass supplies five launches, which write into the tensors that they are given.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from normfast.ops.filters import Filters
from normfast.ops.library import FLOATS
from normfast.ops.reference import Reference, Scoring, beam_error

_MERGED = 1 << 13  # a GPU's merge of beam offers is quadratic, and beyond this a sort is faster
_HEAD_DIM = 256  # the most that a GPU's attention holds in registers
_SHORT_SPAN = 32  # tokens. On a GPU, a longer one repays gathering its keys for torch's attention.
SPAN_KEYS, MOST_SPANS = 256, 64  # the fewest keys that are worth a span, and the most of those
_SPAN_QUERIES = 1 << 14  # times their spans, which is enough to fill a GPU


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


class Entropy(NamedTuple):
    """What the loss's kernel takes beyond the plain cross-entropy."""

    values: Tensor  # [N], which it writes
    scales: Tensor | None  # [N]: their gradient
    softcap: float


class Fused(Reference, ABC):
    """The ranking launches return the first bad row or -1, or None if they only mark such rows."""

    @abstractmethod
    def _sample(
        self,
        logits: Tensor,
        filters: Filters,
        seeds: Tensor,
        step: int | Tensor,
        tokens: Tensor,
        logprobs: Tensor | None,
    ) -> int | None: ...

    @abstractmethod
    def _filter(
        self, logits: Tensor, filters: Filters, at_least: int, out: Tensor
    ) -> int | None: ...

    @abstractmethod
    def _beam_step(
        self,
        logits: Tensor,
        beam_scores: Tensor,
        normalize: bool,
        banned: Tensor,
        offers: int,
        out: tuple[Tensor, Tensor, Tensor],
    ) -> int | None:
        """Launch the beam step on [B * K, V] logits. Each row gives `offers` candidates."""

    @abstractmethod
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
        """Launch the forward pass if `losses` is given, and the backward pass if `grad` is."""

    @abstractmethod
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
        """Launch attention. The queries and any bias are fp32, and so is the CPU kernel's `out`."""

    def sample(
        self, logits: Tensor, filters: Filters, seeds: Tensor, step: int | Tensor, logprobs: bool
    ) -> tuple[Tensor, Tensor]:
        seeds = seeds.contiguous()
        tokens = torch.empty_like(seeds)
        chosen = logits.new_empty(logits.shape[0] if logprobs else 0, dtype=torch.float32)
        bad = self._sample(logits, filters, seeds, step, tokens, chosen if logprobs else None)
        if bad is None and logits.is_cpu:
            bad = _first(tokens < 0)
        if bad is not None and bad >= 0:
            raise filters.error(logits, bad)
        return tokens, chosen

    def filter_logits(self, logits: Tensor, filters: Filters, at_least: int) -> Tensor:
        out = self.empty(logits, *logits.shape)
        bad = self._filter(logits, filters, min(at_least, logits.shape[1]), out)
        if bad is None and logits.is_cpu:
            bad = _first(out.isnan().all(-1))
        if bad is not None and bad >= 0:
            raise filters.error(logits, bad)
        return out

    def beam_step(
        self, logits: Tensor, beam_scores: Tensor, count: int, normalize: bool, banned: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        offers = min(logits.shape[2], count + len(banned))
        if not logits.is_cpu and logits.shape[1] * offers > _MERGED:
            return super().beam_step(logits, beam_scores, count, normalize, banned)
        beam_scores, banned = beam_scores.contiguous(), banned.contiguous()
        scores = beam_scores.new_empty(len(logits), count)
        out = scores, banned.new_empty(scores.shape), banned.new_empty(scores.shape)
        bad = self._beam_step(logits.flatten(0, 1), beam_scores, normalize, banned, offers, out)
        if bad is None and logits.is_cpu:
            bad = _first(out[2][:, 0] < 0)
        if bad is not None and bad >= 0:
            raise beam_error(logits, beam_scores, normalize)
        return out

    def cross_entropy(
        self, logits: Tensor, targets: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        return self._forward(logits, targets, temperature, None, None)

    def cross_entropy_backward(
        self,
        logits: Tensor,
        targets: Tensor,
        normalizers: Tensor,
        scales: Tensor,
        temperature: float,
        out: Tensor | None = None,
    ) -> Tensor:
        out = self.empty(logits, *logits.shape) if out is None else out
        targets, normalizers, scales = (x.contiguous() for x in (targets, normalizers, scales))
        self._loss(logits, targets, temperature, normalizers, None, scales, out)
        return out

    def cross_entropy_into_grad(
        self, logits: Tensor, targets: Tensor, scales: Tensor, temperature: float
    ) -> Tensor:
        return self._forward(logits, targets, temperature, scales.contiguous(), logits)[0]

    def cross_entropy_and_entropy(
        self,
        logits: Tensor,
        targets: Tensor,
        temperature: float,
        softcap: float,
        scales: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        losses, entropies = logits.new_empty(2, len(logits), dtype=torch.float32)
        of_loss, of_entropy = (None, None) if scales is None else scales.contiguous()
        self._loss(
            *(logits, targets.contiguous(), temperature, losses.new_empty(len(logits), 2), losses),
            *(of_loss, None if scales is None else logits, Entropy(entropies, of_entropy, softcap)),
        )
        return losses, entropies

    def _forward(
        self,
        logits: Tensor,
        targets: Tensor,
        temperature: float,
        scales: Tensor | None,
        grad: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        losses = logits.new_empty(len(logits), dtype=torch.float32)
        normalizers = losses.new_empty(len(logits), 2)
        self._loss(logits, targets.contiguous(), temperature, normalizers, losses, scales, grad)
        return losses, normalizers

    def attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        slots: Tensor,
        lengths: Tensor,
        scoring: Scoring,
    ) -> Tensor:
        if not has_attention_kernel(keys, values):
            return super().attention(queries, keys, values, slots, lengths, scoring)
        return self._attention(queries, keys, values, slots, lengths, scoring, None, 1)

    def prefers_span_attention(self, dtype: torch.dtype, most: int) -> bool:
        return most <= _SHORT_SPAN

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
    ) -> Tensor:
        if not has_attention_kernel(keys, values) or scoring.bias is not None:
            return super().span_attention(queries, keys, values, slots, lengths, counts, scoring)
        most = most or len(queries) - len(counts) + 1
        return self._attention(queries, keys, values, slots, lengths, scoring, dense(counts), most)

    def _attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        slots: Tensor,
        lengths: Tensor,
        scoring: Scoring,
        counts: Tensor | None,
        most: int,
    ) -> Tensor:
        inputs = [x.contiguous() for x in (queries.float(), keys, values, slots, lengths)]
        if scoring.bias is not None:
            bias = scoring.bias.float().expand(queries.shape[1], slots.shape[1])
            scoring = scoring._replace(bias=bias.contiguous())
        single, keys, values, slots, lengths = inputs
        out = torch.empty_like(single, dtype=torch.float32 if self.name == "cpu" else values.dtype)
        self._attend(single, keys, values, slots, lengths, scoring, out, counts, most)
        return out.to(values.dtype)


def has_attention_kernel(keys: Tensor, values: Tensor) -> bool:
    return keys.dtype in FLOATS and keys.shape == values.shape and keys.shape[2] <= _HEAD_DIM


def span_results(queries: Tensor, capacity: int) -> Tensor:
    """Allocate [tokens, heads, spans, dim + 2] for a GPU's attention, which divides rows' keys.

    The spans follow from the shapes alone, so a CUDA graph can replay the launch.
    """
    tokens, heads, dim = queries.shape
    spans = min(-(-capacity // SPAN_KEYS), _SPAN_QUERIES // max(1, tokens * heads), MOST_SPANS)
    return queries.new_empty(tokens if spans > 1 else 0, heads, max(1, spans), dim + 2)


def _first(flags: Tensor) -> int:
    return int(flags.byte().argmax()) if flags.any() else -1
