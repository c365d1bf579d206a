"""The best continuations of a prompt's beams: each offers its best, and a merge ranks them."""

import triton
import triton.language as tl

from normfast._kernels import ranking
from normfast._kernels.convert import FLT_MAX, INF, nan, softmax_scale, wide
from normfast._kernels.ranking import CHUNK
from normfast._kernels.sample import weigh


@triton.jit
def offer(
    logits: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    vocab: tl.tensor,
    scratch: tl.tensor,
    per_row: tl.tensor,
    temperature: tl.float64,
    top_k: tl.float64,
    top_p: tl.float64,
    min_p: tl.float64,
    beam_scores: tl.tensor,
    normalize: tl.tensor,
    banned: tl.tensor,
    banned_count: tl.tensor,
    n: tl.tensor,
    scores: tl.tensor,
    tokens: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """A beam's n best tokens, in order of id. One that is not valid offers NaNs."""
    r = tl.program_id(0).to(tl.int64)
    row = ranking.open_row(logits, row_stride, col_stride, vocab, scratch, r)
    top, shift = ranking.row_max(row), tl.load(beam_scores + r).to(tl.float64)
    lanes = tl.arange(0, CHUNK)
    valid = (top < INF) & ((top > -INF) | (normalize == 0)) & (shift < INF)
    if valid:
        if normalize != 0:
            every = tl.full([], -FLT_MAX, tl.float32)
            total = weigh(row, (top, softmax_scale(wide(1))), every, ranking.EVERY_ID, TILE)
            shift -= top.to(tl.float64) + tl.log(total)
        logit, last_id = ranking.best(row, top, n, TILE)
        count, first, taken = ranking.list_chunks(row, logit), 0, 0
        while first < count:
            _, ids, x = ranking.read_listed(row, first, count, TILE)
            kept = (ranking.keeps(logit, last_id, x, ids) & (ids < vocab)).to(tl.int32)
            sizes = tl.sum(kept, 1)
            places = taken + (tl.cumsum(sizes, 0) - sizes)[:, None] + tl.cumsum(kept, 1) - 1
            tl.store(tokens + r * n + places, ids, kept != 0)
            taken += tl.sum(sizes, 0)
            first += TILE
    tl.debug_barrier()
    done = 0
    while done < n:
        at = lanes + done
        offered = tl.load(tokens + r * n + at, at < tl.where(valid, n, 0), 0)
        totals = ranking.read(row, offered, at < n).to(tl.float64) + shift
        if banned is not None:
            i = 0
            while i < banned_count:
                totals = tl.where(offered == tl.load(banned + i), -INF, totals)
                i += 1
        tl.store(scores + r * n + at, tl.where(valid, totals, nan()), at < n)
        done += CHUNK


@triton.jit
def merge(
    scores: tl.tensor,
    tokens: tl.tensor,
    n: tl.tensor,
    total: tl.tensor,
    count: tl.tensor,
    out_scores: tl.tensor,
    out_beams: tl.tensor,
    out_tokens: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """An offer's place is the number of better ones. A prompt has `total`, n from each beam."""
    blocks, lanes = (total + BLOCK - 1) // BLOCK, tl.arange(0, BLOCK)
    prompt = (tl.program_id(0) // blocks).to(tl.int64)
    own_at = tl.program_id(0) % blocks * BLOCK + lanes
    own = tl.load(scores + prompt * total + own_at, own_at < total, 0.0)
    places, spoiled, first = tl.zeros([BLOCK], tl.int32), 0, 0
    while first < total:
        at = lanes + first
        other = tl.load(scores + prompt * total + at, at < total, -INF)
        ahead = ranking.keeps(own[:, None], own_at[:, None] - 1, other[None, :], at[None, :])
        places += tl.sum(ahead.to(tl.int32), 1)
        spoiled += tl.sum((other != other).to(tl.int32), 0)
        first += BLOCK
    places = tl.where(spoiled > 0, own_at, places)
    to, chosen = prompt * count + places, (own_at < total) & (places < count)
    token = tl.load(tokens + prompt * total + own_at, chosen)
    tl.store(out_scores + to, tl.where(spoiled > 0, nan(), own.to(tl.float32)), chosen)
    tl.store(out_beams + to, own_at // n, chosen)
    tl.store(out_tokens + to, tl.where(spoiled > 0, -1, token), chosen)
