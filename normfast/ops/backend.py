"""Which code serves a tensor: the best that its device has, or what the environment forces."""

import functools
import os
import warnings

import torch

from normfast.ops.reference import Reference

_NAMES = ("cpu", "cuda", "triton", "reference")


def select(device: torch.device) -> Reference:
    """The back end for tensors on `device`."""
    environ = os.environ
    return _select(device.type, environ.get("NORMFAST_BACKEND"), environ.get("NORMFAST_CPU_ISA"))


@functools.cache
def _select(device: str, forced: str | None, isa: str | None) -> Reference:
    if forced == "reference":
        return Reference()
    if forced and forced not in _NAMES:
        raise ValueError(f"NORMFAST_BACKEND must be one of {', '.join(_NAMES)}, got {forced!r}")
    if forced and not forced == device == "cpu":
        raise ValueError(f"NORMFAST_BACKEND={forced} is not available for {device} tensors")
    if device != "cpu":
        cause = f"normfast has no kernels for {device}"
    else:
        try:
            from normfast.ops.cpu import Cpu
        except ImportError as error:
            cause = f"normfast's CPU kernels did not load ({error}); `pip install` builds them"
            if forced or isa:
                raise ValueError(cause) from error
        else:
            return Cpu(isa)
    warnings.warn(f"{cause}. Using the slower plain-torch reference.", stacklevel=2)
    return Reference()
