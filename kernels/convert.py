"""Conversions that every program shares."""

import triton
import triton.language as tl

INF = tl.constexpr(float("inf"))
FLT_MAX = tl.constexpr(3.4028234663852886e38)
FLT_MIN = tl.constexpr(1.1754943508222875e-38)
LOG2E = tl.constexpr(1.4426950408889634)


@triton.jit
def nan() -> tl.tensor:
    return tl.full([], 0x7FC00000, tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def wide(x: tl.tensor) -> tl.tensor:
    """An fp64 scalar. A bare constant would be rounded to fp32."""
    return tl.full([], x, tl.float64)


@triton.jit
def positive_float(x: tl.tensor) -> tl.tensor:
    """The nearest positive normal fp32, so that neither 0 nor -inf times it is a NaN."""
    return tl.minimum(tl.maximum(x, wide(FLT_MIN)), wide(FLT_MAX)).to(tl.float32)


@triton.jit
def softmax_scale(temperature: tl.tensor) -> tl.tensor:
    """exp(x / temperature) is exp2(x * this)."""
    return positive_float(wide(LOG2E) / temperature)


@triton.jit
def store_rounded(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    """Store fp32 as the pointers' dtype, to the nearest even. The interpreter truncates bf16."""
    if pointers.dtype.element_ty == tl.bfloat16:
        word = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, (word + 0x7FFF + (word >> 16 & 1)) >> 16, 0x7FC0)
        tl.store(pointers, rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True), mask)
    else:
        tl.store(pointers, x, mask)
