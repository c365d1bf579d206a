"""The log-probabilities of chosen tokens from a model's last states, for any policy loss."""

from typing import Literal, overload

import torch
from torch import Tensor

from normfast.arguments import require_number
from normfast.ops.library import require_integers
from normfast.ops.linear_cross_entropy import Distribution, head_loss


@overload
def token_logprobs(
    hidden: Tensor,
    head_weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = ...,
    temperature: float = ...,
    softcap: float | None = ...,
    ignore_index: int = ...,
    entropy: Literal[False] = ...,
) -> Tensor: ...
@overload
def token_logprobs(
    hidden: Tensor,
    head_weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = ...,
    temperature: float = ...,
    softcap: float | None = ...,
    ignore_index: int = ...,
    entropy: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def token_logprobs(
    hidden: Tensor,
    head_weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    entropy: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Apply a model's head, and return each target's log-probability without holding [N, V] logits.

    Both results are differentiable. With a frozen head it costs two matrix products in all. A
    trainable head, or a gradient through the entropy, has the backward pass make the logits again.

    Args:
        hidden: [..., H] in fp32, fp16 or bf16. Autocast applies as it does to `linear`.
        head_weight: [V, H].
        targets: [...] integers. One outside [0, V) is a ValueError on CPU, and a NaN elsewhere.
        bias: [V], or None. A token whose bias is -inf stays impossible under a cap.
        temperature: divides the logits, after any cap.
        softcap: makes each logit `softcap * tanh(logit / softcap)`, as Gemma's head does.
        ignore_index: the target of rows to leave out. Their results are 0.
        entropy: also return the entropy of each row's whole distribution, in nats.

    Returns:
        The fp32 log-probabilities, in the shape of `targets`, and then the entropies if wanted.

    Example:
        ```python
        logprobs = normfast.token_logprobs(hidden, head.weight, tokens)
        ratio = (logprobs - old_logprobs).exp()
        loss = -torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
        ```
    """
    require_integers("targets", targets)
    if softcap is not None:
        require_number("softcap", softcap, positive=True)
    weights = torch.full_like(targets, -1, dtype=torch.float32)
    logprobs, entropies = head_loss(
        *(hidden, head_weight, bias, targets, weights, Distribution(softcap or 0.0, temperature)),
        reduction="none",
        ignore_index=ignore_index,
        entropy=entropy,
    )
    return (logprobs, entropies) if entropy else logprobs
