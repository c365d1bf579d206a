"""The native CPU back end: tensors to the addresses and strides that csrc/cpu takes.

The kernels hold no references, so every tensor whose address is passed has a name here.
"""

import importlib

import torch
from torch import Tensor

from normfast.ops.filters import Filters
from normfast.ops.library import FLOATS
from normfast.ops.reference import Reference, Scoring, beam_fault

_cpu = importlib.import_module("normfast._cpu")

BUILDS = _cpu.supported()  # by instruction set, the widest last

_DTYPES = {dtype: code for code, dtype in enumerate(FLOATS)}
_NO_MATRIX = (0, 0, 0, 0, 0, 0)
_HUGE = 16 << 20  # bytes; smaller blocks are recycled by malloc, and seldom fault


def _matrix(tensor: Tensor) -> tuple[int, ...]:
    return (tensor.data_ptr(), _DTYPES[tensor.dtype], *tensor.shape, *tensor.stride())


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


class Cpu(Reference):
    name = "cpu"

    def __init__(self, isa: str | None = None) -> None:
        self.isa = isa or list(BUILDS)[-1]
        if self.isa not in BUILDS:
            raise ValueError(
                f"NORMFAST_CPU_ISA={isa} is not available: this CPU has {', '.join(BUILDS)}"
            )
        self._kernels = BUILDS[self.isa]

    def describe(self) -> dict[str, str]:
        return {
            "back end": self.name,
            "instruction set": f"{self.isa} (this CPU has {', '.join(BUILDS)})",
            "threads": str(torch.get_num_threads()) if _cpu.threaded else "1 (no OpenMP)",
        }

    def sample(
        self, logits: Tensor, filters: Filters, seeds: Tensor, step: int | Tensor, logprobs: bool
    ) -> tuple[Tensor, Tensor]:
        per_row, seeds = _dense(filters.per_row), seeds.contiguous()
        tokens = torch.empty_like(seeds)
        chosen = logits.new_empty(logits.shape[0] if logprobs else 0, dtype=torch.float32)
        bad = self._kernels.sample(
            _matrix(logits),
            filters.shared,
            _address(per_row),
            seeds.data_ptr(),
            int(step),
            tokens.data_ptr(),
            chosen.data_ptr() if logprobs else 0,
            torch.get_num_threads(),
        )
        if bad >= 0:
            raise filters.fault(logits, bad)
        return tokens, chosen

    def filter_logits(self, logits: Tensor, filters: Filters, at_least: int) -> Tensor:
        per_row, out = _dense(filters.per_row), self.empty(logits, *logits.shape)
        bad = self._kernels.filter_logits(
            _matrix(logits),
            filters.shared,
            _address(per_row),
            at_least,
            _matrix(out),
            torch.get_num_threads(),
        )
        if bad >= 0:
            raise filters.fault(logits, bad)
        return out

    def beam_step(
        self, logits: Tensor, beam_scores: Tensor, count: int, normalize: bool, banned: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows, beam_scores = logits.flatten(0, 1), beam_scores.contiguous()
        banned = banned.sort().values
        scores = beam_scores.new_empty(len(logits), count)
        beams, tokens = banned.new_empty(scores.shape), banned.new_empty(scores.shape)
        bad = self._kernels.beam_step(
            *(_matrix(rows), beam_scores.data_ptr(), logits.shape[1], count, normalize),
            *(banned.data_ptr(), len(banned)),
            *(scores.data_ptr(), beams.data_ptr(), tokens.data_ptr()),
            torch.get_num_threads(),
        )
        if bad >= 0:
            raise beam_fault(logits, beam_scores, bad)
        return scores, beams, tokens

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
        self._loss(logits, targets, temperature, normalizers.contiguous(), None, scales, out)
        return out

    def cross_entropy_into_grad(
        self, logits: Tensor, targets: Tensor, scales: Tensor, temperature: float
    ) -> Tensor:
        return self._forward(logits, targets, temperature, scales, logits)[0]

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
        self._loss(logits, targets, temperature, normalizers, losses, scales, grad)
        return losses, normalizers

    def _loss(
        self,
        logits: Tensor,
        targets: Tensor,
        temperature: float,
        normalizers: Tensor,
        losses: Tensor | None,
        scales: Tensor | None,
        grad: Tensor | None,
    ) -> None:
        targets, scales = targets.contiguous(), _dense(scales)
        self._kernels.cross_entropy(
            _matrix(logits),
            targets.data_ptr(),
            temperature,
            normalizers.data_ptr(),
            _address(losses),
            _address(scales),
            _NO_MATRIX if grad is None else _matrix(grad),
            torch.get_num_threads(),
        )

    def empty(self, like: Tensor, rows: int, cols: int) -> Tensor:
        matrix = like.new_empty(rows, cols)
        if matrix.nbytes >= _HUGE:
            _cpu.prefer_huge_pages(matrix.data_ptr(), matrix.nbytes)
        return matrix

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None = None
    ) -> Tensor:
        (rows, depth), cols = x.shape, weight.shape[0]
        single = x.dtype == weight.dtype == (x if bias is None else bias).dtype == torch.float32
        if not single or not weight.shape[1] == depth > 0:
            return super().linear(x, weight, bias, out)
        out = self.empty(x, rows, cols) if out is None else out
        weight, bias = weight if 1 in weight.stride() else weight.contiguous(), _dense(bias)
        self._kernels.linear(
            _matrix(x), _matrix(weight), _address(bias), _matrix(out), torch.get_num_threads()
        )
        return out

    def attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        slots: Tensor,
        lengths: Tensor,
        scoring: Scoring,
    ) -> Tensor:
        if keys.dtype not in _DTYPES or keys.shape != values.shape:
            return super().attention(queries, keys, values, slots, lengths, scoring)
        single, slots, lengths = (x.contiguous() for x in (queries.float(), slots, lengths))
        keys, values, out = keys.flatten(1), values.flatten(1), torch.empty_like(single)
        bias = scoring.bias
        if bias is not None:
            bias = bias.float().expand(queries.shape[1], slots.shape[1]).contiguous()
        self._kernels.attention(
            *(single.data_ptr(), _matrix(keys), _matrix(values)),
            *(slots.data_ptr(), lengths.data_ptr(), _address(bias), out.data_ptr()),
            *(*queries.shape, slots.shape[1]),
            *(scoring.window or 0, scoring.scale, scoring.softcap or 0.0),
            torch.get_num_threads(),
        )
        return out.to(values.dtype)
