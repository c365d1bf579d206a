"""Causal attention of each row's newest tokens, over a cache that rows reach through a table.

A program reads a span of one head's keys, a tile at a time, for up to QUERIES of the queries that
share them: the heads of a group and, in a draft, the next tokens. `merge_spans` joins the spans.
"""

import triton
import triton.language as tl
from triton.language import target_info

from normfast._kernels.convert import FLT_MAX, INF, store_rounded


@triton.jit
def product(a: tl.tensor, b: tl.tensor, sums: tl.tensor, IS_HALF: tl.constexpr) -> tl.tensor:
    """sums + a @ b, about as exact as in fp32. IS_HALF says that b was fp16 or bf16.

    Tensor cores keep 11 bits of each number, as TF32. That holds such a b exactly, and a is taken
    in two parts. GPUs before sm_80 have no TF32.
    """
    if IS_HALF and (target_info.cuda_capability_geq(8) or not target_info.is_cuda()):
        high = (a.to(tl.int32, bitcast=True) >> 13 << 13).to(tl.float32, bitcast=True)
        sums = tl.dot(a - high, b, sums, input_precision="tf32")
        sums = tl.dot(high, b, sums, input_precision="tf32")
    else:
        sums = tl.dot(a, b, sums, input_precision="ieee")
    return sums


@triton.jit
def attention(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    counts: tl.tensor,
    last_tokens: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    dim: tl.tensor,
    capacity: tl.tensor,
    tiles: tl.tensor,
    spans: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    DIM: tl.constexpr,
    PIECE: tl.constexpr,
    QUERIES: tl.constexpr,
    SLOTS: tl.constexpr,
    IS_HALF: tl.constexpr,
) -> None:
    program, d, group = tl.program_id(0).to(tl.int64), tl.arange(0, DIM), heads // kv_heads
    tile, kv_head = program % tiles, program // tiles % kv_heads
    span, row = program // (tiles * kv_heads) % spans, program // (tiles * kv_heads * spans)
    count, first_token = 1, row
    if counts is not None:
        count = tl.load(counts + row)
        first_token = tl.load(last_tokens + row) - count
    own = tile * QUERIES + tl.arange(0, QUERIES)
    is_query = own < count * group
    own = tl.minimum(own, count * group - 1)  # a spare query repeats the last
    head, ends = kv_head * group + own % group, tl.load(lengths + row) - count + own // group + 1
    index, in_head = (first_token + own // group) * heads + head, (d < dim)[None, :]

    oldest = tl.maximum(tl.min(ends, 0) - window, 0)
    newest = tl.where(tile * QUERIES < count * group, tl.max(ends, 0), oldest)
    each = (newest - oldest + spans - 1) // spans
    first = oldest + span * each
    end = tl.minimum(first + each, newest)
    top, total = tl.full([QUERIES], -FLT_MAX, tl.float32), tl.zeros([QUERIES], tl.float32)
    sums = tl.zeros([QUERIES, DIM], tl.float32)
    while first < end:
        at = tl.arange(0, SLOTS) + first
        slot = tl.load(slots + row * capacity + tl.minimum(at, end - 1))
        cells, scores = (slot * kv_heads + kv_head) * dim, tl.zeros([QUERIES, SLOTS], tl.float32)
        for piece in tl.static_range(0, DIM, PIECE):  # whole, wide heads would not fit a T4
            e = piece + tl.arange(0, PIECE)[None, :]
            query = tl.load(queries + index[:, None] * dim + e, e < dim, 0.0, volatile=DIM > PIECE)
            k = tl.where(e < dim, tl.load(keys + cells[:, None] + e, e < dim).to(tl.float32), 0.0)
            scores = product(query, tl.trans(k), scores, IS_HALF)
        scores *= scale
        v = tl.load(values + cells[:, None] + d[None, :], in_head)
        v = tl.where(in_head, v.to(tl.float32), 0.0)
        if softcap > 0:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)
        behind = ends[:, None] - at[None, :]
        is_seen = (at < end)[None, :] & (behind > 0) & (behind <= window)
        if bias is not None:
            scores += tl.load(bias + head[:, None] * capacity + at[None, :], is_seen, 0.0)
        scores = tl.where(is_seen, scores, -INF)
        higher = tl.maximum(top, tl.max(scores, 1))
        fade, weights = tl.exp(top - higher), tl.exp(scores - higher[:, None])
        total = total * fade + tl.sum(weights, 1)
        sums = product(weights, v, sums * fade[:, None], IS_HALF)
        top = higher
        first += SLOTS

    is_written = is_query[:, None] & in_head
    if spans == 1:
        divisor = tl.where(is_query, total, 1.0)[:, None]
        store_rounded(out + index[:, None] * dim + d[None, :], sums / divisor, is_written)
    else:
        part = parts + (index * spans + span) * (dim + 2)
        tl.store(part[:, None] + d[None, :], sums, is_written)
        tl.store(part + dim, top, is_query)
        tl.store(part + dim + 1, total, is_query)


@triton.jit
def merge_spans(
    parts: tl.tensor,
    merged: tl.tensor,
    width: tl.tensor,
    spans: tl.tensor,
    DIM: tl.constexpr,
    SPANS: tl.constexpr,
) -> None:
    """A program takes one query. Each of its spans has `width` sums, their maximum and total."""
    index, d, span = tl.program_id(0).to(tl.int64), tl.arange(0, DIM), tl.arange(0, SPANS)
    part, exists = parts + (index * spans + span) * (width + 2), span < spans
    tops = tl.load(part + width, exists, -INF)
    weights = tl.exp(tops - tl.max(tops, 0))
    sums = tl.load(part[:, None] + d[None, :], exists[:, None] & (d < width)[None, :], 0.0)
    total = tl.sum(weights * tl.load(part + width + 1, exists, 0.0), 0)
    mixed = tl.sum(weights[:, None] * sums, 0) / total
    store_rounded(merged + index * width + d, mixed, d < width)
