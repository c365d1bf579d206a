"""The head and the weighted loss as one op, which never holds [N, V] logits.

The weights are known in the forward pass. So each chunk of logits becomes its own gradient in
place and is multiplied back at once, and the backward pass has only to scale the results.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from normfast.arguments import require_integer
from normfast.ops import backend
from normfast.ops.library import define, require_floats, require_shape, require_vocab
from normfast.ops.targets import flatten_targets, normalize, screen, weigh

_CPU_CHUNK_LOGITS, _CHUNK_LOGITS = 1 << 24, 1 << 28
_CHUNK_ALIGN = 64  # rows; fewer leave the matrix products waiting on memory


def _results(hidden: Tensor, head: Tensor, needs: Sequence[bool]) -> list[Tensor]:
    """Allocate fp32 zeros for the losses, and for each gradient that is needed."""
    shapes = [hidden.shape, head.shape, head.shape[:1]]
    shapes = [shape if needed else torch.Size([0]) for shape, needed in zip(shapes, needs)]  # noqa: B905
    return [hidden.new_zeros(shape, dtype=torch.float32) for shape in (*shapes, hidden.shape[:1])]


def _kernel(
    hidden: Tensor,
    head: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    weights: Tensor,
    ignore_index: int,
    temperature: float,
    chunk_size: int,
    summed: bool,
    needs: Sequence[bool],
) -> tuple[Tensor, ...]:
    """Return the weighted loss, the gradients of its sum, and the unweighted losses.

    `needs` says which of hidden, head, bias and weights want a gradient.
    """
    kernels, vocab = backend.select(hidden.device), len(head)
    targets, stray = screen(targets, ignore_index, vocab)
    d_hidden, d_head, d_bias, losses = _results(hidden, head, needs)
    counts = (targets >= 0) & ((weights != 0) | needs[3])
    if hidden.is_cpu:
        live = counts.nonzero()[:, 0]
    else:  # finding the rows that count would cost a sync, so the others are only made harmless
        live, targets = torch.arange(len(counts), device=counts.device), targets.where(counts, -1)
        hidden = hidden.where(counts[:, None], 0)
    buffer = kernels.empty(hidden, min(chunk_size, len(live)), vocab)
    # Gradients are made at unit scale, where fp16 keeps them, and scaled in fp32.
    unit = weights.abs().amax().clamp(min=1e-30) if len(live) else 1.0
    for rows in live.split(chunk_size) if len(live) else ():
        x = hidden[rows]
        logits = kernels.linear(x, head, bias, buffer[: len(rows)])
        if not any(needs[:3]):
            losses[rows] = kernels.cross_entropy(logits, targets[rows], temperature)[0]
            continue
        scales = weights[rows] / unit
        losses[rows] = kernels.cross_entropy_into_grad(logits, targets[rows], scales, temperature)
        grad = logits
        if needs[0]:
            d_hidden[rows] = kernels.linear(grad, head.T, None).float()
        if needs[1] and (hidden.is_cpu or head.dtype == torch.float32):
            kernels.linear(grad.T, x.T, d_head, d_head)
        elif needs[1]:
            d_head += grad.T @ x
        if needs[2]:
            d_bias += grad.sum(0, dtype=torch.float32)
    losses.masked_fill_(stray, torch.nan)
    loss = weigh(losses, weights)
    return (
        loss.sum() if summed else loss,
        *(d.mul_(unit) for d in (d_hidden, d_head, d_bias)),
        losses,
    )


def _fake(hidden: Tensor, head: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    *_, summed, needs = arguments
    loss = hidden.new_empty(() if summed else hidden.shape[:1], dtype=torch.float32)
    return loss, *_results(hidden, head, needs)


_forward = define(
    "linear_cross_entropy(Tensor hidden, Tensor head, Tensor? bias, Tensor targets, "
    "Tensor weights, int ignore_index, float temperature, SymInt chunk_size, bool summed, "
    "bool[] needs) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _kernel,
    _fake,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *ctx.settings, ctx.summed, _ = inputs[5:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:5], *output[1:])


@once_differentiable
def _differentiate(ctx: Any, upstream: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    hidden, head, bias, targets, weights, d_hidden, d_head, d_bias, losses = ctx.saved_tensors
    for_hidden, for_head, for_bias, _, for_weights = ctx.needs_input_grad[:5]
    if ctx.summed:
        d_head, d_bias = d_head * upstream, d_bias * upstream
    elif for_head or for_bias:  # these sum over rows, whose own scales are known only now
        again = (hidden, head, bias, targets, weights * upstream, *ctx.settings)
        _, _, d_head, d_bias, _ = _forward(*again, True, [False, for_head, for_bias, False])
    return (
        (d_hidden * upstream[..., None]).to(hidden.dtype) if for_hidden else None,
        d_head.to(head.dtype) if for_head else None,
        d_bias.to(bias.dtype) if for_bias else None,
        None,
        torch.where(losses.isfinite() | (weights != 0), losses, 0) * upstream
        if for_weights
        else None,
        *[None] * 5,
    )


torch.library.register_autograd(_forward, _differentiate, setup_context=_save)


def _checked(hidden: Tensor, head: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Any]:
    require_floats("hidden", hidden)
    require_floats("head_weight", head)
    if head.dim() != 2 or hidden.shape[-1:] != head.shape[1:]:
        raise ValueError(
            "hidden and head_weight must be [..., H] and [V, H], "
            f"got {list(hidden.shape)} and {list(head.shape)}"
        )
    require_vocab(head.shape[0])
    if bias is not None:
        require_floats("bias", bias)
        require_shape("bias", bias, head.shape[:1])
    if torch.is_autocast_enabled(hidden.device.type):
        dtype = torch.get_autocast_dtype(hidden.device.type)
        hidden, head, bias = (
            hidden.to(dtype),
            head.to(dtype),
            None if bias is None else bias.to(dtype),
        )
    for name, tensor in (("head_weight", head), ("bias", bias)):
        if tensor is not None and (tensor.dtype, tensor.device) != (hidden.dtype, hidden.device):
            raise ValueError(
                f"{name} must be {hidden.dtype} on {hidden.device}, as hidden is, "
                f"got {tensor.dtype} on {tensor.device}"
            )
    return hidden, head, bias


def linear_scaled_cross_entropy(
    hidden: Tensor,
    head_weight: Tensor,
    targets: Tensor,
    weights: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    temperature: float = 1.0,
    chunk_size: int | None = None,
) -> Tensor:
    """Apply a model's head and then `scaled_cross_entropy`, without holding all the logits.

    It costs three matrix products, two if the head is frozen, and on a CPU none for rows that
    are ignored or weigh zero. With reduction="none", a trainable head costs a fourth.

    Args:
        hidden: [..., H] in fp32, fp16 or bf16. Autocast applies as it does to `linear`.
        head_weight: [V, H].
        targets, weights, ignore_index, reduction, temperature: as for `scaled_cross_entropy`.
        bias: [V], or None.
        chunk_size: the rows whose logits are held at once. By default they are about 16M logits on
            a CPU, and 256M elsewhere.

    Returns:
        The fp32 loss: a scalar, or with reduction="none" one for each target.

    Example:
        ```python
        loss = normfast.linear_scaled_cross_entropy(hidden, head.weight, tokens, advantages)
        ```
    """
    hidden, head, bias = _checked(hidden, head_weight, bias)
    shape = hidden.shape[:-1]
    targets, weights = flatten_targets(
        hidden, targets, weights, ignore_index, reduction, temperature
    )
    if chunk_size is None:
        logits = _CPU_CHUNK_LOGITS if hidden.is_cpu else _CHUNK_LOGITS
        chunk_size = max(1, logits // head.shape[0] // _CHUNK_ALIGN) * _CHUNK_ALIGN
    else:
        require_integer("chunk_size", chunk_size, 1)
    summed, rows = reduction != "none", hidden.reshape(targets.shape[0], head.shape[1])
    needs = [
        torch.is_grad_enabled() and tensor is not None and tensor.requires_grad and now
        for tensor, now in ((hidden, True), (head, summed), (bias, summed), (weights, True))
    ]
    settings = (ignore_index, temperature, chunk_size, summed, needs)
    loss: Tensor = _forward(rows, head, bias, targets, weights, *settings)[0]
    return normalize(loss, targets, ignore_index, reduction) if summed else loss.view(shape)
