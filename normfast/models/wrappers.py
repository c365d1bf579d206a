"""Seeing through the wrappers that TRL, accelerate and autocast put on a model's `forward`.

They copy the name and the module of what they wrap, and so look like anyone's. Only a function's
globals show where it was defined.
"""

import inspect
from typing import Any, NamedTuple

import torch
from torch import nn


class KnownForward(NamedTuple):
    """A forward that `generate` may replace by its class's own, under this autocast if any."""

    autocast: torch.dtype | None = None


def _home(wrapper: Any) -> str:
    return str(getattr(wrapper, "__globals__", {}).get("__name__", type(wrapper).__module__))


def _enclosed(function: Any) -> list[Any]:
    return list(inspect.getclosurevars(function).nonlocals.values())


def _see_through(forward: Any, module: nn.Module) -> KnownForward | None:
    if inspect.ismethod(forward):
        return _see_through(forward.__func__, module) if forward.__self__ is module else None
    if forward is type(module).forward:
        return KnownForward()
    home, wrapped = _home(forward), getattr(forward, "__wrapped__", None)
    if wrapped is None:
        return None
    if home == "accelerate.utils.operations":  # it converts the outputs to fp32
        return _see_through(wrapped, module)
    if home == "torch.amp.autocast_mode" and _see_through(wrapped, module) is not None:
        (context,) = (x for x in _enclosed(forward) if isinstance(x, torch.autocast))
        return KnownForward(context.fast_dtype)
    # TRL's has the class's signature, and hands a call of `generate` to the forward it encloses.
    if home.startswith("trl.") and wrapped is type(module).forward:
        inner = [x for x in _enclosed(forward) if callable(x)]
        return _see_through(inner[0], module) if len(inner) == 1 else None
    return None


def known_forward(module: nn.Module) -> KnownForward | None:
    """Return what the module's forward comes to, or None if anyone else's code is in it."""
    if "forward" not in vars(module):
        return KnownForward()
    is_model = hasattr(type(module), "generate")
    return _see_through(vars(module)["forward"], module) if is_model else None


def unwrap_copy(copy: nn.Module, original: nn.Module) -> None:
    """Take a known wrapper off a copy of a module, where it would still call the original."""
    if known_forward(original) is not None:
        vars(copy).pop("forward", None)
