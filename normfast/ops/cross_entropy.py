"""Cross-entropy with a weight for each token."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from normfast.ops import backend
from normfast.ops.library import define, require_floats, require_vocab
from normfast.ops.targets import flatten_targets, normalize, screen, weigh


def _forward_kernel(
    logits: Tensor, targets: Tensor, ignore_index: int, temperature: float, inplace: bool
) -> tuple[Tensor, Tensor, Tensor]:
    targets, stray = screen(targets, ignore_index, logits.shape[1])
    losses, normalizers = backend.select(logits.device).cross_entropy(logits, targets, temperature)
    return losses.masked_fill(stray, torch.nan), normalizers, targets


def _forward_fake(logits: Tensor, targets: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    losses = logits.new_empty(logits.shape[0], dtype=torch.float32)
    return losses, losses.new_empty(logits.shape[0], 2), targets.new_empty(targets.shape)


_forward = define(
    "cross_entropy(Tensor logits, Tensor targets, int ignore_index, float temperature, "
    "bool inplace) -> (Tensor, Tensor, Tensor)",
    _forward_kernel,
    _forward_fake,
)
_backward = define(
    "cross_entropy_backward(Tensor logits, Tensor targets, Tensor normalizers, Tensor scales, "
    "float temperature) -> Tensor",
    lambda logits, *rest: backend.select(logits.device).cross_entropy_backward(logits, *rest),
    lambda logits, *_: logits.new_empty(logits.shape),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    logits, _, _, ctx.temperature, ctx.inplace = inputs
    _, normalizers, targets = output
    ctx.mark_non_differentiable(normalizers)
    ctx.save_for_backward(logits, targets, normalizers)


@once_differentiable
def _differentiate(ctx: Any, scales: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    logits, targets, normalizers = ctx.saved_tensors
    arguments = (logits, targets, normalizers, scales, ctx.temperature)
    if ctx.inplace:
        grad = backend.select(logits.device).cross_entropy_backward(*arguments, logits.detach())
        torch.autograd.graph.increment_version(logits)
    else:
        grad = _backward(*arguments)
    return grad, None, None, None, None


torch.library.register_autograd(_forward, _differentiate, setup_context=_save)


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
    inplace = inplace and not torch.compiler.is_compiling()
    inplace = inplace and rows.stride(1) == 1 and rows.stride(0) >= vocab
    losses = weigh(_forward(rows, targets, ignore_index, temperature, inplace)[0], weights)
    if reduction == "none":
        return losses.view(shape)
    return normalize(losses.sum(), targets, ignore_index, reduction)
