"""Causal attention of a row's newest tokens, in tiles, so that no tensor is length × length."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from normfast.ops.reference import Scoring

_TILE = 256  # queries
_CAPPED_SCORES = 1 << 21  # the most that are held at once, unless a tile of 16 queries has more


def _capped(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, cap: float) -> Tensor:
    """Attend with scores of cap * tanh(score / cap), which SDPA cannot compute."""
    grouped = q.unflatten(1, (k.shape[1], -1)).flatten(2, 3)
    scores = (grouped @ k.mT).float().mul_(scale / cap).tanh_()
    weights = mask.add(scores.unflatten(2, (-1, q.shape[2])), alpha=cap).softmax(-1)
    return (weights.flatten(2, 3).to(v.dtype) @ v).view(*q.shape[:3], -1)


def _band(queries: int, keys: int, window: int, like: Tensor) -> Tensor:
    """Return an additive mask for the last `queries` of `keys` tokens."""
    places = torch.arange(keys, device=like.device)
    behind = places[keys - queries :, None] - places
    return like.new_zeros(queries, keys).masked_fill_((behind < 0) | (behind >= window), -torch.inf)


def _sdpa(q: Tensor, *inputs: Tensor, **options: Any) -> Tensor:
    """Call torch's attention, but not cuDNN's, which builds a new plan for each new length.

    torch tries cuDNN first for half precision on recent GPUs. Its switch is for the whole process.
    """
    is_switched = not q.is_cpu and torch.backends.cuda.cudnn_sdp_enabled()
    try:
        if is_switched:
            torch.backends.cuda.enable_cudnn_sdp(False)
        return functional.scaled_dot_product_attention(q, *inputs, **options)  # type: ignore[arg-type]
    finally:
        if is_switched:
            torch.backends.cuda.enable_cudnn_sdp(True)


def causal_attention(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
    """Attend from the [R, H, Q, D] queries of the last Q tokens to [R, H_kv, L, D] keys."""
    (rows, heads, count, _), length = q.shape, k.shape[2]
    scale, window, cap = scoring.scale, min(scoring.window or length, length), scoring.softcap
    if not q.is_cpu and not cap:  # few GPU kernels take grouped heads, and the others are not tiled
        k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    grouped = heads != k.shape[1]
    if count == length == window and not cap:
        return _sdpa(q, k, v, is_causal=True, scale=scale, enable_gqa=grouped)

    tile = max(16, _CAPPED_SCORES // (rows * heads * window)) if cap else _TILE
    tile = min(tile, _TILE, count)
    # Each tile's mask is a view of this one, so the backward pass keeps no other.
    band = _band(tile, min(length, window + tile - 1), window, q)
    outputs, end = [], length - count
    for queries in q.split(tile, 2):
        size = queries.shape[2]
        first, end = max(0, end + 1 - window), end + size
        inputs = queries, k[:, :, first:end], v[:, :, first:end], band[-size:, first - end :]
        if not cap:
            outputs.append(_sdpa(*inputs, scale=scale, enable_gqa=grouped))
        elif torch.is_grad_enabled():  # compute the scores again, in place of keeping them all
            options = {"use_reentrant": False, "preserve_rng_state": False}
            outputs.append(checkpoint(_capped, *inputs, scale, cap, **options))  # type: ignore[arg-type]
        else:
            outputs.append(_capped(*inputs, scale, cap))
    return torch.cat(outputs, 2)
