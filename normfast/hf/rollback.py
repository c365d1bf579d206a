"""Putting a caller's cache back as it was, whichever of transformers' classes it has."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import DynamicLayer, StaticLayer

Undo = Callable[[], None]


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict) else container.extend)(contents)


@torch.inference_mode()  # in which any tensor may be written
def _rewrite(tensor: Tensor, start: Tensor) -> None:
    tensor.zero_()[tuple(map(slice, start.shape))] = start


def _undos(value: Any, layer: Any = None) -> Iterator[Undo]:
    """Yield what restores a part of a cache. `layer` is given with a layer's keys and values."""
    if isinstance(value, Tensor):
        if isinstance(layer, StaticLayer):  # only zeros follow what it has read
            yield partial(_rewrite, value, value[:, :, : int(layer.get_seq_length())].clone())
        elif not isinstance(layer, DynamicLayer):  # which replaces its tensors, and writes none
            yield partial(_rewrite, value, value.detach().clone())
    elif isinstance(value, list | dict):
        yield partial(_refill, value, value.copy())
        for part in value.values() if isinstance(value, dict) else value:
            yield from _undos(part)
    elif isinstance(value, Cache) or any(x in type(value).__name__ for x in ("Cache", "Layer")):
        state = {} if isinstance(value, torch.nn.Module) else getattr(value, "__dict__", {})
        yield partial(_refill, state, state.copy())
        for name, part in state.items():
            yield from _undos(part, value if name in ("keys", "values") else None)


@contextmanager
def rolled_back(cache: Any, *, always: bool = False) -> Iterator[None]:
    """Leave `cache`, which may be None, as it is now if the block fails or is interrupted."""
    undos, is_done = list(_undos(cache)), False
    try:
        yield
        is_done = True
    finally:
        if always or not is_done:
            for undo in undos:
                undo()
