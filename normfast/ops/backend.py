"""Which code serves a tensor: the best that its device has, or what the environment forces."""

import functools
import importlib
import os

import torch

from normfast.notices import warn
from normfast.ops.filters import NO_FILTERS
from normfast.ops.reference import Reference

_NAMES = ("cpu", "cuda", "triton", "reference")
_BEST_FIRST = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}


def select(device: torch.device) -> Reference:
    """Return the back end for tensors on `device`."""
    environ = os.environ
    return _select(device, environ.get("NORMFAST_BACKEND"), environ.get("NORMFAST_CPU_ISA"))


def candidates(device: torch.device) -> tuple[str, ...]:
    """Return the names of the fused back ends that could serve `device`, the best first."""
    return _BEST_FIRST.get(device.type, ())


def load(name: str, device: torch.device, isa: str | None = None) -> Reference:
    """Return that back end, once it has shown that it launches on `device`."""
    kind = getattr(importlib.import_module(f"normfast.ops.{name}"), name.title())
    kernels: Reference = kind(isa) if name == "cpu" else kind()
    logits = torch.zeros(1, 2, dtype=torch.float32, device=device)
    seeds = torch.zeros(1, dtype=torch.int64, device=device)
    kernels.sample(logits, NO_FILTERS, seeds, 0, False)
    return kernels


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@functools.cache
def _select(device: torch.device, forced: str | None, isa: str | None) -> Reference:
    if forced == "reference":
        return Reference()
    if forced and forced not in _NAMES:
        raise ValueError(f"NORMFAST_BACKEND must be one of {', '.join(_NAMES)}, got {forced!r}")
    interpreted = forced == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    if forced and forced not in candidates(device) and not interpreted:
        raise ValueError(f"NORMFAST_BACKEND={forced} is not available for {device.type} tensors")
    chosen, failures = Reference(), []
    for name in (forced,) if forced else candidates(device):
        try:
            chosen = load(name, device, isa)
            break
        except Exception as error:  # a missing module, an old driver, a compiler that fails...
            cause = first_line(error)
            if forced or (isa and name == "cpu"):
                variable = f"NORMFAST_BACKEND={forced}" if forced else f"NORMFAST_CPU_ISA={isa}"
                raise ValueError(f"{variable} is not available: {cause}") from error
            failures.append(f"its {name} kernels did not load ({cause})")
    if failures or chosen.name == "reference":
        causes = " and ".join(failures) or f"it has no kernels for {device.type}"
        warn(f"normfast is using its {chosen.name} back end: {causes}")
    return chosen
