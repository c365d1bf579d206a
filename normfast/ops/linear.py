"""`torch.nn.functional.linear` on the back end's matrix product, forward and backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import Parameter, functional
from torch.overrides import TorchFunctionMode

from normfast.ops import backend

_PLAIN = (Tensor, Parameter)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return backend.select(x.device).linear(x, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        product = backend.select(grad.device).linear
        d_weight = None
        if for_weight:  # in the weight's own layout, or autograd would copy it into that
            by_input = weight.stride(0) == 1
            d_weight = product(x.T, grad.T, None).T if by_input else product(grad.T, x.T, None)
        d_x = product(grad, weight.T, None) if for_x else None
        return d_x, d_weight, grad.sum(0) if for_bias else None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Multiply [..., K] x by an [N, K] weight, with any strides, and add the bias."""
    shape, rows = x.shape, x.shape[:-1].numel()
    # A subclass, such as a quantised tensor, may have no data.
    if type(x) not in _PLAIN or type(weight) not in _PLAIN:
        return functional.linear(x, weight, bias)
    if not (x.is_cpu and weight.is_cpu and x.layout == weight.layout == torch.strided):
        return functional.linear(x, weight, bias)
    kernels, needs_gradient = backend.select(x.device), torch.is_grad_enabled()
    if (
        (not needs_gradient and kernels.prefers_torch(weight, rows))
        or x.dtype != weight.dtype
        or (bias is not None and (bias.dtype, bias.shape) != (x.dtype, weight.shape[:1]))
        or torch.is_autocast_enabled("cpu")
    ):
        return functional.linear(x, weight, bias)
    product = _Linear.apply if needs_gradient else kernels.linear
    out: Tensor = product(x.reshape(rows, shape[-1]), weight, bias)
    return out.view(*shape[:-1], weight.shape[0])


class _LoraLinear(torch.autograd.Function):
    """The adapter's products are too thin for the back end's tiles, so they are torch's."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float
    ) -> Tensor:
        low_rank, ctx.scale = (x @ a.T).mul_(scale), scale
        ctx.save_for_backward(x, weight, a, b, low_rank)
        return backend.select(x.device).linear(x, weight, bias).addmm_(low_rank, b.T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, a, b, low_rank = ctx.saved_tensors
        for_x, _, _, for_a, for_b, _ = ctx.needs_input_grad
        d_low_rank, product = (grad @ b).mul_(ctx.scale), backend.select(grad.device).linear
        return (
            product(grad, weight.T, None).addmm_(d_low_rank, a) if for_x else None,
            *(None, None),
            d_low_rank.T @ x if for_a else None,
            grad.T @ low_rank if for_b else None,
            None,
        )


def lora_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float
) -> Tensor | None:
    """Return `linear(x, weight, bias) + scale * x @ a.T @ b.T`, with no temporary of that size.

    It is None unless all are plain fp32 tensors on a CPU, and the weight and the bias are frozen.
    """
    frozen = [weight] if bias is None else [weight, bias]
    if torch.is_autocast_enabled("cpu") or any(t.requires_grad for t in frozen):
        return None
    if not all(
        type(t) in _PLAIN and t.is_cpu and t.dtype == torch.float32 for t in (x, a, b, *frozen)
    ):
        return None
    out: Tensor = _LoraLinear.apply(x.reshape(-1, x.shape[-1]), weight, bias, a, b, scale)  # type: ignore[no-untyped-call]
    return out.view(*x.shape[:-1], len(weight))


class NativeProducts(TorchFunctionMode):
    """Sends this thread's calls of `functional.linear` to `linear`, whatever code makes them.

    It adds microseconds to every other op, so it pays only where torch's product is very slow.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is functional.linear and not kwargs and args[0].dim() > 0 and args[1].dim() == 2:
            return linear(*args)
        return func(*args, **(kwargs or {}))
