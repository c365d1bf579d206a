"""The head and the weighted loss as one op, which never holds [N, V] logits.

The weights are known in the forward pass. So each chunk of logits becomes its own gradient in
place and is multiplied back at once, and the backward pass has only to scale the results.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfast.arguments import require_integer
from normfast.ops import backend
from normfast.ops.autograd import differentiable, is_transformed
from normfast.ops.filters import make_filters
from normfast.ops.library import define, require_floats, require_shape, require_vocab, scalar
from normfast.ops.reference import capped
from normfast.ops.targets import flatten_targets, normalize, screen, weigh

_CPU_CHUNK_LOGITS, _CHUNK_LOGITS = 1 << 24, 1 << 28
_CHUNK_ALIGN = 64  # rows; fewer leave the matrix products waiting on memory


class Distribution(NamedTuple):
    """What turns a head's output into the distribution of the next token, in this order."""

    softcap: float = 0.0  # 0 for none
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0

    def dropped(self, logits: Tensor, targets: Tensor) -> Tensor | None:
        """Return where top-k and top-p drop a token of [N, V] logits, but never a target."""
        if not self.top_k and self.top_p == 1:
            return None
        scores = capped(logits.detach().float(), self.softcap) if self.softcap else logits.detach()
        filters = make_filters(scores, self.temperature, self.top_k, self.top_p, 0.0)
        kept = backend.select(logits.device).filter_logits(scores, filters, 1)
        return kept.isneginf().scatter_(1, targets[:, None].clamp(min=0), False)


def _results(hidden: Tensor, head: Tensor, needs: Sequence[bool]) -> list[Tensor]:
    """Allocate fp32 zeros for the entropies, each gradient that is needed, and the losses."""
    shapes = [hidden.shape, head.shape, head.shape[:1]]
    shapes = [shape if needed else torch.Size([0]) for shape, needed in zip(shapes, needs)]  # noqa: B905
    rows = hidden.shape[:1]
    return [hidden.new_zeros(shape, dtype=torch.float32) for shape in (rows, *shapes, rows)]


def _kernel(
    hidden: Tensor,
    head: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    weights: Tensor,
    entropy_weights: Tensor | None,
    host_temperature: Tensor,
    ignore_index: int,
    settings: Sequence[float],
    chunk_size: int,
    summed: bool,
    needs: Sequence[bool],
) -> tuple[Tensor, ...]:
    """Return the weighted loss, the entropies, the gradients of both's weighted sum, and the
    unweighted losses.

    `needs` says which of hidden, head, bias and weights want a gradient. The entropies are computed
    only if they have weights, which may be zeros.
    """
    kernels, vocab = backend.select(hidden.device), len(head)
    (softcap, top_k, top_p), temperature = settings, host_temperature.item()
    distribution = Distribution(softcap, temperature, int(top_k), top_p)
    targets, stray = screen(targets, ignore_index, vocab)
    entropies, d_hidden, d_head, d_bias, losses = _results(hidden, head, needs)
    has_entropy = entropy_weights is not None
    both = torch.stack(
        [weights, torch.zeros_like(weights) if entropy_weights is None else entropy_weights]
    )
    counts = (targets >= 0) & (both.any(0) | needs[3])
    if hidden.is_cpu:
        live = counts.nonzero()[:, 0]
    else:  # finding the rows that count would cost a sync, so the others are only made harmless
        live, targets = torch.arange(len(counts), device=counts.device), targets.where(counts, -1)
        hidden = hidden.where(counts[:, None], 0)
    buffer = kernels.empty(hidden, min(chunk_size, len(live)), vocab)
    # Gradients are made at unit scale, where fp16 keeps them, and scaled in fp32.
    unit = both.abs().amax().clamp(min=1e-30) if len(live) else 1.0
    for rows in live.split(chunk_size) if len(live) else ():
        x, own = hidden[rows], targets[rows]
        logits = kernels.linear(x, head, bias, buffer[: len(rows)])
        if (dropped := distribution.dropped(logits, own)) is not None:
            logits.masked_fill_(dropped, -torch.inf)
        scales = both[:, rows] / unit if any(needs[:3]) else None
        if has_entropy or softcap:
            losses[rows], entropies[rows] = kernels.cross_entropy_and_entropy(
                logits, own, temperature, softcap, scales
            )
        elif scales is None:
            losses[rows] = kernels.cross_entropy(logits, own, temperature)[0]
        else:
            losses[rows] = kernels.cross_entropy_into_grad(logits, own, scales[0], temperature)
        grad = logits
        if needs[0]:
            d_hidden[rows] = kernels.linear(grad, head.T, None).float()
        if needs[1] and (hidden.is_cpu or head.dtype == torch.float32):
            kernels.linear(grad.T, x.T, d_head, d_head)
        elif needs[1]:
            d_head += grad.T @ x
        if needs[2]:
            d_bias += grad.sum(0, dtype=torch.float32)
    loss = weigh(losses.masked_fill_(stray, torch.nan), weights)
    return (
        loss.sum() if summed else loss,
        entropies.masked_fill_(stray, torch.nan),
        *(d.mul_(unit) for d in (d_hidden, d_head, d_bias)),
        losses,
    )


def _fake(hidden: Tensor, head: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    *_, summed, needs = arguments
    loss = hidden.new_empty(() if summed else hidden.shape[:1], dtype=torch.float32)
    return loss, *_results(hidden, head, needs)


_forward = define(
    "linear_cross_entropy(Tensor hidden, Tensor head, Tensor? bias, Tensor targets, "
    "Tensor weights, Tensor? entropy_weights, Tensor temperature, int ignore_index, "
    "float[] settings, SymInt chunk_size, bool summed, bool[] needs) -> "
    "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _kernel,
    _fake,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *ctx.settings, ctx.summed, _ = inputs[7:]
    ctx.mark_non_differentiable(*output[1 if inputs[5] is None else 2 :])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:5], inputs[6], *output[2:])


def _differentiate(
    ctx: Any, saved: tuple[Any, ...], upstream: Tensor | None, of_entropy: Tensor | None, *_: None
) -> tuple[Tensor | None, ...]:
    hidden, head, bias, targets, weights, temperature, d_hidden, d_head, d_bias, losses = saved
    for_hidden, for_head, for_bias, _, for_weights = ctx.needs_input_grad[:5]
    upstream = torch.zeros_like(weights) if upstream is None else upstream
    # The forward pass has made the loss's gradient for each row, or for their sum. A sum over rows
    # whose own scales are known only now, or any gradient of the entropy, takes the logits again.
    scales = weights * upstream, of_entropy
    again = (hidden, head, bias, targets, *scales, temperature, *ctx.settings, True)
    if of_entropy is not None:
        d_hidden, d_head, d_bias = _forward(*again, [for_hidden, for_head, for_bias, False])[2:5]
    else:
        d_hidden = d_hidden * upstream[..., None] if for_hidden else None
        if ctx.summed:
            d_head, d_bias = d_head * upstream, d_bias * upstream
        elif for_head or for_bias:
            d_head, d_bias = _forward(*again, [False, for_head, for_bias, False])[3:5]
    return (
        d_hidden.to(hidden.dtype) if for_hidden else None,
        d_head.to(head.dtype) if for_head else None,
        d_bias.to(bias.dtype) if for_bias else None,
        None,
        torch.where(losses.isfinite() | (weights != 0), losses, 0) * upstream
        if for_weights
        else None,
        *[None] * 7,
    )


_linear_cross_entropy = differentiable(_forward, _save, _differentiate)


def _needs_gradient(tensor: Tensor | None) -> bool:
    """A tensor inside `vmap` does not say whether it needs one."""
    if tensor is None or not torch.is_grad_enabled():
        return False
    return tensor.requires_grad or is_transformed(tensor)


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


def head_loss(
    hidden: Tensor,
    head: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    weights: Tensor,
    distribution: Distribution,
    *,
    reduction: str,
    ignore_index: int = -100,
    chunk_size: int | None = None,
    entropy: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return `linear_scaled_cross_entropy` under `distribution`, and the entropies if wanted."""
    hidden, head, bias = _checked(hidden, head, bias)
    shape = hidden.shape[:-1]
    targets, weights = flatten_targets(
        hidden, targets, weights, ignore_index, reduction, distribution.temperature
    )
    if chunk_size is None:
        logits = _CPU_CHUNK_LOGITS if hidden.is_cpu else _CHUNK_LOGITS
        chunk_size = max(1, logits // head.shape[0] // _CHUNK_ALIGN) * _CHUNK_ALIGN
    else:
        require_integer("chunk_size", chunk_size, 1)
    summed, rows = reduction != "none", hidden.reshape(targets.shape[0], head.shape[1])
    needs = [
        now and _needs_gradient(tensor)
        for tensor, now in ((hidden, True), (head, summed), (bias, summed), (weights, True))
    ]
    inputs = rows, head, bias, targets, weights, torch.zeros_like(weights) if entropy else None
    softcap, temperature, top_k, top_p = map(float, distribution)
    settings = ignore_index, [softcap, top_k, top_p], chunk_size, summed, needs
    loss, entropies = _linear_cross_entropy(*inputs, scalar(temperature), *settings)[:2]
    loss = normalize(loss, targets, ignore_index, reduction) if summed else loss.view(shape)
    return loss, entropies.view(shape)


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
    inputs = hidden, head_weight, bias, targets, weights, Distribution(temperature=temperature)
    return head_loss(
        *inputs, reduction=reduction, ignore_index=ignore_index, chunk_size=chunk_size
    )[0]
