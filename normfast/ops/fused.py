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
    ) -> None:
        """Launch attention. The queries, any bias and `out` are fp32."""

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
        if keys.dtype not in FLOATS or keys.shape != values.shape or keys.shape[2] > _HEAD_DIM:
            return super().attention(queries, keys, values, slots, lengths, scoring)
        inputs = [x.contiguous() for x in (queries.float(), keys, values, slots, lengths)]
        if scoring.bias is not None:
            bias = scoring.bias.float().expand(queries.shape[1], slots.shape[1])
            scoring = scoring._replace(bias=bias.contiguous())
        single, keys, values, slots, lengths = inputs
        out = torch.empty_like(single)
        self._attend(single, keys, values, slots, lengths, scoring, out)
        return out.to(values.dtype)


def _first(flags: Tensor) -> int:
    return int(flags.byte().argmax()) if flags.any() else -1
