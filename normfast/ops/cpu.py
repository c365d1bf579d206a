"""The native CPU back end."""

import ctypes
import importlib
import os
from functools import partial
from typing import Any

import torch
from torch import Tensor

from normfast.ops.fused import dense
from normfast.ops.gpt2_block import BlockWeights
from normfast.ops.int8 import Int8Weight
from normfast.ops.native import Native, address, matrix

_cpu = importlib.import_module("normfast._cpu")

BUILDS = _cpu.supported()  # by instruction set, the widest last

_HUGE = 4_000_000  # bytes; a smaller block seldom holds a whole 2 MB page
_PAUSE_SOFT = 1  # OpenMP's omp_pause_soft

# A forked child has none of OpenMP's threads, and would wait for them for ever. So they are let go
# before a fork, and each side starts its own when it next needs them.
if _pause := getattr(ctypes.CDLL(_cpu.__file__), "omp_pause_resource_all", None):
    os.register_at_fork(before=partial(_pause, _PAUSE_SOFT))


class Cpu(Native):
    name = "cpu"

    def __init__(self, isa: str | None = None) -> None:
        self.isa = isa or list(BUILDS)[-1]
        if self.isa not in BUILDS:
            raise ValueError(f"this CPU has only {', '.join(BUILDS)}")
        self._kernels = BUILDS[self.isa]

    def describe(self) -> dict[str, str]:
        return {
            "back end": self.name,
            "instruction set": f"{self.isa} (this CPU has {', '.join(BUILDS)})",
            "threads": str(torch.get_num_threads()) if _cpu.threaded else "1 (no OpenMP)",
        }

    def _run(self, kernel: Any, like: Tensor, offers: int | None, *arguments: Any) -> int | None:
        bad: int | None = kernel(*arguments, torch.get_num_threads())
        return bad

    def empty(self, like: Tensor, rows: int, cols: int) -> Tensor:
        out = like.new_empty(rows, cols)
        if out.nbytes >= _HUGE:
            _cpu.prefer_huge_pages(out.data_ptr(), out.nbytes)
        return out

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None = None
    ) -> Tensor:
        (rows, depth), cols = x.shape, weight.shape[0]
        single = x.dtype == weight.dtype == (x if bias is None else bias).dtype == torch.float32
        if not single or not weight.shape[1] == depth > 0:
            return super().linear(x, weight, bias, out)
        out = self.empty(x, rows, cols) if out is None else out
        weight, bias = weight if 1 in weight.stride() else weight.contiguous(), dense(bias)
        addend = address(bias), cols if bias is not None and bias.dim() == 2 else 0
        self._kernels.linear(
            matrix(x), matrix(weight), *addend, matrix(out), torch.get_num_threads()
        )
        return out

    def linear_int8(self, x: Tensor, weight: Int8Weight, bias: Tensor | None) -> Tensor:
        out = self.empty(x, x.shape[0], weight.scales.shape[0])
        operands = weight.packed.data_ptr(), weight.scales.data_ptr(), address(bias)
        self._kernels.linear_int8(matrix(x), *operands, matrix(out), torch.get_num_threads())
        return out

    def gpt2_block(
        self,
        hidden: Tensor,
        weights: BlockWeights,
        keys: Tensor,
        values: Tensor,
        slots: Tensor,
        lengths: Tensor,
    ) -> Tensor:
        hidden, slots, lengths = hidden.contiguous(), slots.contiguous(), lengths.contiguous()
        out, (size, heads, dim) = torch.empty_like(hidden), keys.shape
        stored = [(x.data_ptr(), 0, size, heads * dim, heads * dim, 1) for x in (keys, values)]
        self._kernels.gpt2_block(
            *(hidden.data_ptr(), out.data_ptr(), *weights.native_arguments, *stored),
            *(slots.data_ptr(), lengths.data_ptr(), slots.shape[0], heads, dim, slots.shape[1]),
            torch.get_num_threads(),
        )
        return out
