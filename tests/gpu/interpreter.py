"""Triton's interpreter, with the rounding of a GPU's tensor cores, which it would hide."""

import numpy as np


def _as_tf32(handle):
    kept = np.ascontiguousarray(handle.data).view(np.uint32) >> 13 << 13
    return type(handle)(kept.view(np.float32), handle.dtype)


def install():
    from triton.runtime.interpreter import InterpreterBuilder

    exact = InterpreterBuilder.create_dot

    def create_dot(builder, a, b, sums, precision, *rest):
        if precision.name == "TF32" and a.data.dtype == np.float32:
            a, b = _as_tf32(a), _as_tf32(b)
        return exact(builder, a, b, sums, precision, *rest)

    InterpreterBuilder.create_dot = create_dot
