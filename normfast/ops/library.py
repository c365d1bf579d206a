"""The `torch.ops.normfast` namespace, and the checks that its ops share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.float16, torch.bfloat16)  # in the order of csrc's Dtype
MAX_VOCAB = 2**30  # the kernels hold ids in 32 bits

_LIBRARY = torch.library.Library("normfast", "DEF")


def define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Register an op whose `kernel` serves every device, and return it."""
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"normfast::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.normfast, name).default


def require_floats(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in FLOATS:
        got = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"{name} must be a float32, float16 or bfloat16 tensor, got {got}")


def require_integers(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor of integers, got {type(tensor).__name__}")
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise TypeError(f"{name} must be a tensor of integers, got {tensor.dtype}")


def require_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")


def require_vocab(size: int) -> None:
    if not 0 < size <= MAX_VOCAB:
        raise ValueError(f"the vocabulary must have between 1 and {MAX_VOCAB} tokens, got {size}")


def scalar(value: float, device: torch.device | str = "cpu") -> Tensor:
    """Return a number as a tensor, so that one compiled graph serves all its values.

    `torch.compile` makes a constant of a float that is given to a custom op or to `full`, and
    compiles again for each new one. It does not for a product.
    """
    device = torch.device(device)
    return torch.ones((), dtype=widest_float(device), device=device) * value


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64
