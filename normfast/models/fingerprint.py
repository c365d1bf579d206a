"""A quick look at whether a model has changed, which reads none of its weights."""

from collections.abc import Hashable
from typing import Any

import torch

from normfast.models import adapters, internals


def fingerprint(model: Any) -> Hashable:
    """Return a value that changes with any tensor, module or adapter, and with autocast.

    It misses only a write that torch does not count: one through `.data`, or to an inference
    tensor.
    """
    device, modules = model.device.type, list(model.modules())
    tensors = (x for module in modules for x in internals.own_tensors(module))
    return (
        tuple(map(id, modules)),
        tuple((id(x), x.data_ptr(), x.dtype, internals.version(x)) for x in tensors),
        adapters.state(model),
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
    )
