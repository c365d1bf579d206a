"""A batch's sampling settings, in the form that the back ends take."""

import sys
from collections.abc import Sequence
from numbers import Integral, Real
from typing import NamedTuple

import torch
from torch import Tensor

from normfast.ops.library import require_integers, require_shape, scalar, widest_float

Setting = float | Tensor

# Each setting's upper limit, and its range in words. The order is that of csrc's Filters.
_RANGES = {
    "temperature": (sys.float_info.max, "finite and at least 0"),
    "top_k": (sys.float_info.max, "at least 0"),
    "top_p": (1.0, "between 0 and 1"),
    "min_p": (1.0, "between 0 and 1"),
}


def flaw(row: Tensor) -> str:
    """Return what is wrong with a row of logits whose maximum is not finite."""
    top = row.amax()
    return "a NaN" if top.isnan() else "a +inf" if top > 0 else "only -inf"


class Filters(NamedTuple):
    shared: Sequence[float]  # temperature, top_k, top_p and min_p
    per_row: Tensor | None  # the same as a dense [B, 4], in place of `shared`

    def table(self, logits: Tensor) -> Tensor:
        if self.per_row is not None:
            return self.per_row
        shared = logits.new_tensor(self.shared, dtype=widest_float(logits.device))
        return shared.expand(len(logits), 4)

    def valid(self, logits: Tensor) -> Tensor:
        """Return [B] flags of whether each row and its settings define a distribution."""
        table = self.table(logits)
        limits = table.new_tensor([limit for limit, _ in _RANGES.values()])
        return ((table >= 0) & (table <= limits)).all(-1) & logits.amax(-1).isfinite()

    def error(self, logits: Tensor, row: int) -> ValueError:
        """Return the error that says why `row` is not valid."""
        values = self.table(logits)[row].tolist()
        for (name, (limit, rule)), value in zip(_RANGES.items(), values, strict=True):
            if not 0 <= value <= limit:
                return ValueError(f"{name} must be {rule}, got {value} in row {row}")
        cause = flaw(logits[row])
        return ValueError(f"row {row} of the logits has {cause}, so it defines no distribution")


NO_FILTERS = Filters((1.0, 0.0, 1.0, 0.0), None)


def _varies(value: float) -> bool:
    """Whether `torch.compile` has seen this number change, and now traces it as a symbol."""
    from torch.fx.experimental.symbolic_shapes import has_static_value  # it imports sympy

    return not has_static_value(value)


def make_filters(logits: Tensor, *settings: Setting) -> Filters:
    """Check the four settings. Values inside tensors are left to the kernel, to spare a sync."""
    shared, per_row = [], False
    for (name, (limit, rule)), value in zip(_RANGES.items(), settings, strict=True):
        if not isinstance(value, (int, float)) and isinstance(value, Tensor):
            if name == "top_k":
                require_integers(name, value)
            if value.dim():
                require_shape(name, value, logits.shape[:1])
            per_row = True
            continue
        if not isinstance(value, (int, Integral) if name == "top_k" else (float, int, Real)):
            kind = "an integer" if name == "top_k" else "a number"
            raise TypeError(f"{name} must be {kind} or a [B] tensor, got {value!r}")
        if not 0 <= value <= limit:
            raise ValueError(f"{name} must be {rule}, got {value}")
        shared.append(float(value))
        per_row = per_row or (torch.compiler.is_compiling() and _varies(value))
    if not per_row:
        return Filters(shared, None)
    dtype, device = widest_float(logits.device), logits.device
    columns = [  # filled on the device: a copy from the host could not be captured in a graph
        value.detach().to(device, dtype)
        if isinstance(value, Tensor)
        else scalar(float(value), device)
        for value in settings
    ]
    return Filters([0.0] * 4, torch.stack([x.expand(logits.shape[0]) for x in columns], -1))


def sampling_error(
    logits: Tensor,
    row: int,
    temperature: Setting = 1.0,
    top_k: int | Tensor = 0,
    top_p: Setting = 1.0,
    min_p: Setting = 0.0,
) -> ValueError:
    """Return the error that a CPU raises, for a row to which another device gave the token -1."""
    return make_filters(logits, temperature, top_k, top_p, min_p).error(logits, row)
