"""The native CPU back end."""

import ctypes
import importlib
import os
from functools import partial
from typing import Any

import torch
from torch import Tensor

from normfast.ops.blocks import Blocks, Buffers, RunBlocks
from normfast.ops.fused import dense
from normfast.ops.library import FLOATS
from normfast.ops.native import Native, address, matrix
from normfast.ops.quantized import QuantizedWeight, Weight
from normfast.ops.reference import share_a_dtype

_cpu = importlib.import_module("normfast._cpu")

BUILDS = _cpu.supported()  # by instruction set, the widest last

_HUGE = 4_000_000  # bytes; a smaller block seldom holds a whole 2 MB page
_PAUSE_SOFT = 1  # OpenMP's omp_pause_soft
# Instructions that only torch's product uses, by the weight's dtype and by whether it is stored as
# [outputs, inputs]. A rule decides and not a timing, so that results repeat from run to run.
_MATRIX_UNITS = {
    (torch.bfloat16, True): ("amx_bf16", "bf16"),  # the second is Arm's
    (torch.bfloat16, False): ("amx_bf16", "bf16", "avx512_bf16"),
    (torch.float16, True): ("amx_fp16",),
    (torch.float16, False): ("amx_fp16",),
}
_MANY_ROWS = 32  # from here on a product waits for arithmetic, and not for memory
_MKL_ROWS = {True: 80, False: 128}  # from which MKL repays its repacking, on Intel's processors

_pause = getattr(ctypes.CDLL(_cpu.__file__), "omp_pause_resource_all", None)


def release_threads() -> None:
    """End this thread's idle OpenMP threads. It starts new ones when it next needs them."""
    if _pause:
        _pause(_PAUSE_SOFT)


# A forked child has none of OpenMP's threads, and would wait for them for ever.
os.register_at_fork(before=release_threads)


def _addend(tensor: Tensor | None) -> tuple[int, ...] | None:
    """Return a matrix as the kernels take it. A vector is one row, with a stride of 0."""
    if tensor is None:
        return None
    if tensor.dim() == 2:
        return matrix(tensor)
    data, dtype, cols, stride = matrix(tensor)
    return data, dtype, 1, cols, 0, stride


def _weight(weight: Weight) -> tuple[tuple[int, ...], int, int]:
    if isinstance(weight, QuantizedWeight):
        values = (weight.packed.data_ptr(), 0, *weight.shape, 0, 0)
        return values, weight.bits, weight.scales.data_ptr()
    return matrix(weight), 0, 0


def _fields(value: Any) -> Any:
    """Return a part of `Blocks` as csrc/bindings/layers.h takes it."""
    if isinstance(value, tuple | list):
        return tuple(map(_fields, value))
    if isinstance(value, Tensor) and value.dim() == 1:
        return _addend(value)
    return _weight(value) if isinstance(value, Weight) else value


class Cpu(Native):
    name = "cpu"

    def __init__(self, isa: str | None = None) -> None:
        self.isa = isa or list(BUILDS)[-1]
        if self.isa not in BUILDS:
            raise ValueError(f"this CPU has only {', '.join(BUILDS)}")
        self._kernels = BUILDS[self.isa]
        # A build that was asked for by name always runs its own product.
        self._capabilities = {} if isa else torch.cpu.get_capabilities()
        is_intel = self._capabilities.get("cpu_name", "").startswith("Intel")
        self._has_tuned_mkl = is_intel and torch.backends.mkl.is_available()

    def describe(self) -> dict[str, str]:
        return {
            "back end": self.name,
            "processor": torch.cpu.get_capabilities()["cpu_name"],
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

    def prefers_torch(self, weight: Weight, rows: int) -> bool:
        if rows < _MANY_ROWS or not isinstance(weight, Tensor):
            return False
        if weight.dtype == torch.float32:
            return self._has_tuned_mkl and rows >= _MKL_ROWS[weight.stride(1) == 1]
        units = _MATRIX_UNITS.get((weight.dtype, weight.stride(1) == 1), ())
        return any(map(self._capabilities.get, units))

    def linear(
        self, x: Tensor, weight: Weight, bias: Tensor | None, out: Tensor | None = None
    ) -> Tensor:
        (rows, depth), cols = x.shape, weight.shape[0]
        fits = x.dtype in FLOATS and weight.shape[1] == depth > 0
        if not fits or (self.prefers_torch(weight, rows) and share_a_dtype(x, weight, bias, out)):
            return super().linear(x, weight, bias, out)
        if isinstance(weight, Tensor) and 1 not in weight.stride():
            weight = weight.contiguous()
        out = self.empty(x, rows, cols) if out is None else out
        threads = torch.get_num_threads()
        self._kernels.linear(matrix(x), _weight(weight), _addend(bias), matrix(out), threads)
        return out

    def prefers_span_attention(self, dtype: torch.dtype, most: int) -> bool:
        return not any(map(self._capabilities.get, _MATRIX_UNITS.get((dtype, True), ())))

    def bind_blocks(self, model: Blocks, buffers: Buffers) -> RunBlocks:
        cache, rotations = (list(map(matrix, x)) for x in (buffers.cache, buffers.rotations))
        bound = _cpu.BoundBlocks(
            _fields(model), (cache, rotations, _addend(buffers.kept), buffers.kept_blocks)
        )
        bound.tensors = model, buffers  # it has only their addresses
        return partial(self._run_blocks, bound)

    def _run_blocks(
        self,
        bound: Any,
        hidden: Tensor,
        slots: Tensor,
        lengths: Tensor,
        counts: Tensor | None = None,
        *,
        positions: Tensor | None = None,
        new_slots: Tensor | None = None,
        every_token: bool = False,
    ) -> Tensor:
        hidden = hidden.contiguous()
        out = hidden.new_empty(len(hidden if every_token else lengths), hidden.shape[1])
        indices = [dense(x) for x in (slots, lengths, counts, positions, new_slots)]
        self._kernels.blocks(
            *(bound, matrix(hidden), *map(address, indices), *slots.shape, out.data_ptr()),
            *(every_token, torch.get_num_threads()),
        )
        return out
