"""Cross-entropy with a weight for each token."""

from typing import Any

import torch
from torch import Tensor

from normfast.ops import backend
from normfast.ops.autograd import differentiable, is_transformed
from normfast.ops.library import define, require_floats, require_vocab, scalar
from normfast.ops.targets import flatten_targets, normalize, screen, weigh


def _forward_kernel(
    logits: Tensor, targets: Tensor, ignore_index: int, temperature: Tensor, inplace: bool
) -> tuple[Tensor, Tensor, Tensor]:
    targets, stray = screen(targets, ignore_index, logits.shape[1])
    kernels = backend.select(logits.device)
    losses, normalizers = kernels.cross_entropy(logits, targets, temperature.item())
    return losses.masked_fill(stray, torch.nan), normalizers, targets


def _forward_fake(logits: Tensor, targets: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    losses = logits.new_empty(logits.shape[0], dtype=torch.float32)
    return losses, losses.new_empty(logits.shape[0], 2), targets.new_empty(targets.shape)


def _backward_kernel(
    logits: Tensor,
    targets: Tensor,
    normalizers: Tensor,
    scales: Tensor,
    temperature: Tensor,
    out: Tensor | None = None,
) -> Tensor:
    return backend.select(logits.device).cross_entropy_backward(
        logits, targets, normalizers, scales, temperature.item(), out
    )


_forward = define(
    "cross_entropy(Tensor logits, Tensor targets, int ignore_index, Tensor temperature, "
    "bool inplace) -> (Tensor, Tensor, Tensor)",
    _forward_kernel,
    _forward_fake,
)
_backward = define(
    "cross_entropy_backward(Tensor logits, Tensor targets, Tensor normalizers, Tensor scales, "
    "Tensor temperature) -> Tensor",
    _backward_kernel,
    lambda logits, *_: logits.new_empty(logits.shape),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    logits, _, _, temperature, ctx.inplace = inputs
    _, normalizers, targets = output
    ctx.mark_non_differentiable(normalizers)
    ctx.save_for_backward(logits, targets, normalizers, temperature)


def _differentiate(
    ctx: Any, saved: tuple[Tensor, ...], scales: Tensor, *_: Tensor
) -> tuple[Tensor | None, ...]:
    logits, targets, normalizers, temperature = saved
    arguments = (logits, targets, normalizers, scales, temperature)
    if ctx.inplace:
        grad = _backward_kernel(*arguments, logits.detach())
        torch.autograd.graph.increment_version(logits)
    else:
        grad = _backward(*arguments)
    return grad, None, None, None, None


_cross_entropy = differentiable(_forward, _save, _differentiate)


def scaled_cross_entropy(
    logits: Tensor,
    targets: Tensor,
    weights: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    temperature: float = 1.0,
    inplace: bool = False,
) -> Tensor:
    """Return `weights * cross_entropy(logits / temperature, targets)` for each token, in fp32.

    Args:
        logits: [..., V] in fp32, fp16 or bf16, with any strides.
        targets: [...] integers. One outside [0, V) is a ValueError on CPU, and a NaN elsewhere.
        weights: [...], of any sign. A row that weighs zero adds nothing, whatever its logits.
        ignore_index: the target of rows to leave out.
        reduction: "mean" over the targets that are not ignored (0 if none), "sum" or "none".
        temperature: divides the logits.
        inplace: let the backward pass write the gradient over the logits. It bumps their version,
            so autograd raises if anything else still needs them.

    Returns:
        The fp32 loss: a scalar, or with reduction="none" one for each target.

    Example:
        ```python
        normfast.scaled_cross_entropy(logits, tokens, advantages).backward()
        ```
    """
    require_floats("logits", logits)
    require_vocab(logits.shape[-1] if logits.dim() else 0)
    shape, vocab = logits.shape[:-1], logits.shape[-1]
    targets, weights = flatten_targets(
        logits, targets, weights, ignore_index, reduction, temperature
    )
    rows = logits if logits.dim() == 2 else logits.reshape(-1, vocab)
    # Rows must be dense and apart to be overwritten, and a compiled graph plans its own memory.
    inplace = inplace and not torch.compiler.is_compiling() and not is_transformed(rows)
    inplace = inplace and rows.stride(1) == 1 and rows.stride(0) >= vocab
    losses = _cross_entropy(rows, targets, ignore_index, scalar(float(temperature)), inplace)[0]
    losses = weigh(losses, weights)
    if reduction == "none":
        return losses.view(shape)
    return normalize(losses.sum(), targets, ignore_index, reduction)
