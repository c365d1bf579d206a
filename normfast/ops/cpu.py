"""The native CPU back end: tensors to the addresses and strides that csrc/cpu takes.

The kernels hold no references, so every tensor whose address is passed has a name here.
"""

import importlib

import torch
from torch import Tensor

from normfast.ops.filters import Filters
from normfast.ops.library import FLOATS
from normfast.ops.reference import Reference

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
        if weight.stride(1) != 1 and rows < cols:
            # Only the weight must be dense, so trade places and copy the smaller matrix.
            out.copy_(self.linear(weight, x.contiguous(), None).T)
            return out if bias is None else out.add_(bias)
        weight, bias = weight if weight.stride(1) == 1 else weight.contiguous(), _dense(bias)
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
        scale: float,
        window: int | None,
        softcap: float | None,
    ) -> Tensor:
        if not queries.dtype == keys.dtype == torch.float32 or keys.shape != values.shape:
            return super().attention(queries, keys, values, slots, lengths, scale, window, softcap)
        inputs = [tensor.contiguous() for tensor in (queries, keys, values, slots, lengths)]
        out = torch.empty_like(inputs[0])
        rows, heads, dim = queries.shape
        self._kernels.attention(
            *(tensor.data_ptr() for tensor in (*inputs, out)),
            *(rows, heads, keys.shape[1], dim, slots.shape[1]),
            *(window or 0, scale, softcap or 0.0),
            torch.get_num_threads(),
        )
        return out
