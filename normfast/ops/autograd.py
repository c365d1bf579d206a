"""Gradients of custom ops, for autograd, `torch.compile` and `torch.func` alike."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def is_transformed(tensor: Tensor) -> bool:
    """Whether it is one of `torch.func`'s wrappers, which have no memory of their own."""
    return not torch.compiler.is_compiling() and torch.func.debug_unwrap(tensor) is not tensor


class _FirstDerivative(torch.autograd.Function):
    """Passes a gradient on, and raises if it is differentiated by anything that it came from.

    `once_differentiable` would leave it a constant if the upstream gradient was one.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(gradient: Tensor, *_: Tensor | None) -> Tensor:
        return gradient.view_as(gradient)

    @staticmethod
    def setup_context(*_: Any) -> None:
        pass

    @staticmethod
    def backward(*_: Any) -> None:
        raise NotImplementedError("normfast's losses have no second derivative")


def differentiable(
    op: Any, save: Callable[..., None], differentiate: Callable[..., tuple[Tensor | None, ...]]
) -> Callable[..., Any]:
    """Give `op` a first derivative, and return the function by which to call it.

    `save` is an autograd function's `setup_context`, and `differentiate` is its `backward`.
    """

    def once(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors  # activation checkpointing lets them be read only once
        with torch.no_grad():
            gradients = differentiate(ctx, saved, *upstream)
        if not torch.is_grad_enabled():
            return gradients
        mark: Any = _FirstDerivative.apply
        return tuple(x if x is None else mark(x, *saved, *upstream) for x in gradients)

    class Transformable(torch.autograd.Function):
        """`torch.func` refuses the function that `register_autograd` makes."""

        generate_vmap_rule = True
        setup_context, backward = staticmethod(save), staticmethod(once)

        @staticmethod
        def forward(*arguments: Any) -> Any:
            return op(*arguments)

    def call(*arguments: Any) -> Any:
        run: Any = op if torch.compiler.is_compiling() else Transformable.apply
        return run(*arguments)

    torch.library.register_autograd(op, once, setup_context=save)
    return call
