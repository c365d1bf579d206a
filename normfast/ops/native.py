"""Tensors to the addresses and strides that csrc/bindings/ops.h takes."""

from abc import abstractmethod
from typing import Any

from torch import Tensor

from normfast.ops.filters import Filters
from normfast.ops.fused import Entropy, Fused, span_results
from normfast.ops.library import FLOATS
from normfast.ops.reference import Scoring

_DTYPES = {dtype: code for code, dtype in enumerate(FLOATS)}
_NO_MATRIX = (0, 0, 0, 0, 0, 0)


def matrix(tensor: Tensor) -> tuple[int, ...]:
    return (tensor.data_ptr(), _DTYPES[tensor.dtype], *tensor.shape, *tensor.stride())


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class Native(Fused):
    _kernels: Any

    @abstractmethod
    def _run(self, kernel: Any, like: Tensor, offers: int | None, *arguments: Any) -> int | None:
        """Call `kernel` where `like` is. Unless `offers` is None, it ranks the tokens of `like`."""

    def _sample(
        self,
        logits: Tensor,
        filters: Filters,
        seeds: Tensor,
        step: int | Tensor,
        tokens: Tensor,
        logprobs: Tensor | None,
    ) -> int | None:
        return self._run(
            *(self._kernels.sample, logits, 0, matrix(logits)),
            *(filters.shared, address(filters.per_row), seeds.data_ptr()),
            *((step, 0) if isinstance(step, int) else (0, step.data_ptr())),
            *(tokens.data_ptr(), address(logprobs)),
        )

    def _filter(self, logits: Tensor, filters: Filters, at_least: int, out: Tensor) -> int | None:
        return self._run(
            *(self._kernels.filter_logits, logits, 0, matrix(logits)),
            *(filters.shared, address(filters.per_row), at_least, matrix(out)),
        )

    def _beam_step(
        self,
        logits: Tensor,
        beam_scores: Tensor,
        normalize: bool,
        banned: Tensor,
        offers: int,
        out: tuple[Tensor, Tensor, Tensor],
    ) -> int | None:
        return self._run(
            *(self._kernels.beam_step, logits, offers, matrix(logits)),
            *(beam_scores.data_ptr(), beam_scores.shape[1], out[0].shape[1], normalize),
            *(banned.data_ptr(), len(banned), *map(address, out)),
        )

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
        entropies, entropy_scales, softcap = entropy or (None, None, 0.0)
        self._run(
            *(self._kernels.cross_entropy, logits, None, matrix(logits)),
            *(targets.data_ptr(), temperature, *map(address, (normalizers, losses, scales))),
            _NO_MATRIX if grad is None else matrix(grad),
            *(address(entropies), address(entropy_scales), softcap),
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
        parts = span_results(queries, slots.shape[1]) if self.name == "cuda" else None
        self._run(
            *(self._kernels.attention, queries, None, queries.data_ptr()),
            *(matrix(keys.flatten(1)), matrix(values.flatten(1))),
            *map(address, (slots, lengths, scoring.bias, out)),
            *(slots.shape[0], *queries.shape[1:], slots.shape[1]),
            *(scoring.window or 0, scoring.scale, scoring.softcap or 0.0, address(counts)),
            *(len(queries), most, 1 if parts is None else parts.shape[2], address(parts)),
        )
