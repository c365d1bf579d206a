"""Which code serves a tensor: the best that its device has, or what the environment forces."""

import functools
import importlib
import os

import torch

from normfast.notices import warn
from normfast.ops.checked import Checked
from normfast.ops.first_use import Fallbacks, first_line
from normfast.ops.reference import Reference

__all__ = ["candidates", "first_line", "load", "select"]

_NAMES = ("cpu", "cuda", "triton", "reference")
_BEST_FIRST = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}


def select(device: torch.device) -> Reference:
    """Return the back end for tensors on `device`. A GPU's checks each kernel's first use."""
    environ = os.environ
    return _select(device, environ.get("NORMFAST_BACKEND"), environ.get("NORMFAST_CPU_ISA"))


def candidates(device: torch.device) -> tuple[str, ...]:
    """Return the names of the fused back ends that could serve `device`, the best first."""
    return _BEST_FIRST.get(device.type, ())


def load(name: str, device: torch.device, isa: str | None = None) -> Reference:
    """Return that back end itself, whose results nothing checks."""
    kind = getattr(importlib.import_module(f"normfast.ops.{name}"), name.title())
    kernels: Reference = kind(isa) if name == "cpu" else kind()
    return kernels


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
    names = (forced,) if forced else candidates(device)
    for name in names:
        try:
            chosen = load(name, device, isa)
            break
        except Exception as error:  # a missing module or library, an instruction set that is absent
            cause = first_line(error)
            if forced or (isa and name == "cpu"):
                variable = f"NORMFAST_BACKEND={forced}" if forced else f"NORMFAST_CPU_ISA={isa}"
                raise ValueError(f"{variable} is not available: {cause}") from error
            failures.append(f"its {name} kernels did not load ({cause})")
    if failures or chosen.name == "reference":
        causes = " and ".join(failures) or f"it has no kernels for {device.type}"
        warn(f"normfast is using its {chosen.name} back end: {causes}")
    if device.type == "cpu" or chosen.name == "reference":
        return chosen
    options = [*names[len(failures) :], "reference"]
    backends = Fallbacks(device, options, "its {} back end", bool(forced))
    return Checked(backends, functools.cache(lambda name: load(name, device)))
