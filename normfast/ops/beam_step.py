"""The best continuations of a set of beams."""

import torch
from torch import Tensor

from normfast.arguments import require_integer
from normfast.ops import backend
from normfast.ops.library import (
    define,
    require_floats,
    require_integers,
    require_shape,
    require_vocab,
)


def _fake(logits: Tensor, beam_scores: Tensor, count: int, *_: object) -> tuple[Tensor, ...]:
    dtypes = (torch.float32, torch.int64, torch.int64)
    return tuple(logits.new_empty(logits.shape[0], count, dtype=dtype) for dtype in dtypes)


_beam_step = define(
    "beam_step(Tensor logits, Tensor beam_scores, SymInt count, bool normalize, Tensor banned) "
    "-> (Tensor, Tensor, Tensor)",
    lambda logits, *rest: backend.select(logits.device).beam_step(logits, *rest),
    _fake,
)


def beam_step(
    logits: Tensor,
    beam_scores: Tensor,
    num_candidates: int,
    *,
    normalize: bool = True,
    banned: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the best `num_candidates` of `log_softmax(logits) + beam_scores` for each batch row.

    Args:
        logits: [B, K, V] in fp32, fp16 or bf16, with any strides.
        beam_scores: [B, K]. A beam may score -inf.
        num_candidates: at most K * V.
        normalize: False takes the logits as log-probabilities, and allows a beam of only -inf.
        banned: ids that score -inf after the log-softmax, as an EOS does under `min_new_tokens`.
            Those outside [0, V) ban nothing.

    Returns:
        fp32 scores, beams in [0, K) and tokens, each [B, num_candidates], best first, with no
        gradient. Among finite equals the lower beam is first, then the lower token. A NaN or a +inf
        is a ValueError on CPU, and elsewhere gives its batch row NaN scores and tokens of -1.

    Example:
        ```python
        scores, beams, tokens = normfast.beam_step(torch.randn(2, 4, 1000), torch.zeros(2, 4), 8)
        ```
    """
    require_floats("logits", logits)
    if logits.dim() != 3:
        raise ValueError(f"logits must be [B, K, V], got {list(logits.shape)}")
    require_vocab(logits.shape[2])
    if not isinstance(beam_scores, Tensor):
        raise TypeError(f"beam_scores must be a tensor, got {type(beam_scores).__name__}")
    require_shape("beam_scores", beam_scores, logits.shape[:2])
    require_integer("num_candidates", num_candidates, 1)
    if num_candidates > (most := logits.shape[1] * logits.shape[2]):
        raise ValueError(f"num_candidates must be at most K * V = {most}, got {num_candidates}")
    if banned is None:
        banned = logits.new_empty(0, dtype=torch.int64)
    else:
        require_integers("banned", banned)
        banned = banned.to(logits.device, torch.int64).flatten()
    result: tuple[Tensor, Tensor, Tensor] = _beam_step(
        logits.detach(),
        beam_scores.detach().to(logits.device, torch.float32),
        num_candidates,
        normalize,
        banned,
    )
    return result
