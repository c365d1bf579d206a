"""Faster forward passes for a model's layers, lent for the length of a block."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from normfast.ops.linear import linear

Forwards = Mapping[nn.Module, Callable[..., Any]]


def _linear(module: nn.Linear, x: Tensor) -> Tensor:
    return linear(x, module.weight, module.bias)


def _conv1d(module: Any, x: Tensor) -> Tensor:
    return linear(x, module.weight.T, module.bias)


def _gelu(module: nn.Module, x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")  # one pass, where transformers makes eight


_FASTER: dict[type, Callable[..., Tensor]] = {
    nn.Linear: _linear,
    Conv1D: _conv1d,
    NewGELUActivation: _gelu,
}


def faster_forwards(model: nn.Module) -> Forwards:
    """Subclasses, and modules whose forward is already someone else's, are left as they are."""
    return {
        module: partial(_FASTER[type(module)], module)
        for module in model.modules()
        if type(module) in _FASTER and "forward" not in vars(module)
    }


@contextmanager
def replaced(forwards: Forwards) -> Iterator[None]:
    """Run each function in place of its module's own forward."""
    before = {module: vars(module).get("forward") for module in forwards}
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, own in before.items():
            vars(module).pop("forward", None)
            if own is not None:
                vars(module)["forward"] = own


def accelerated(model: nn.Module) -> AbstractContextManager[None]:
    return replaced(faster_forwards(model))


@contextmanager
def weights_by_output(model: nn.Module) -> Iterator[None]:
    """Store GPT-2's [in, out] weights transposed, as the matrix product reads them fastest.

    Only their strides change: there is no second copy to go stale.
    """
    weights = [m.weight for m in model.modules() if isinstance(m, Conv1D) and m.weight.is_cpu]
    try:
        for weight in weights:
            weight.data = weight.data.T.contiguous().T
        yield
    finally:
        for weight in weights:
            weight.data = weight.data.contiguous()
