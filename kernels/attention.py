"""Attention for one new token a row, over a cache that rows reach through a table of slots."""

import triton
import triton.language as tl

from normfast._kernels.convert import FLT_MAX, INF


@triton.jit
def attention(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    dim: tl.tensor,
    capacity: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    DIM: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """A program takes one head of one row, by online softmax."""
    program, d = tl.program_id(0).to(tl.int64), tl.arange(0, DIM)
    row, head = program // heads, program % heads
    query, length = tl.load(queries + program * dim + d, d < dim, 0.0), tl.load(lengths + row)
    top, total = tl.full([], -FLT_MAX, tl.float32), tl.zeros([], tl.float32)
    sums, first = tl.zeros([DIM], tl.float32), tl.maximum(length - window, 0)
    while first < length:
        at = tl.arange(0, SLOTS) + first
        slot = tl.load(slots + row * capacity + at, at < length, 0)
        cells = ((slot * kv_heads + head // (heads // kv_heads)) * dim)[:, None] + d[None, :]
        present = (at < length)[:, None] & (d < dim)[None, :]
        k = tl.where(present, tl.load(keys + cells, present).to(tl.float32), 0.0)
        v = tl.where(present, tl.load(values + cells, present).to(tl.float32), 0.0)
        scores = tl.sum(k * query[None, :], 1) * scale
        if softcap is not None:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)
        if bias is not None:
            scores += tl.load(bias + head * capacity + at, at < length, 0.0)
        scores = tl.where(at < length, scores, -INF)
        higher = tl.maximum(top, tl.max(scores, 0))
        fade, weights = tl.exp(top - higher), tl.exp(scores - higher)
        total = total * fade + tl.sum(weights, 0)
        sums = sums * fade + tl.sum(weights[:, None] * v, 0)
        top = higher
        first += SLOTS
    tl.store(out + program * dim + d, sums / total, d < dim)
