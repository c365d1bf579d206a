"""Sampling and filtering, by the method of csrc/common/draw.h and with its random numbers."""

import triton
import triton.language as tl

from normfast._kernels import ranking
from normfast._kernels.convert import (
    FLT_MAX,
    INF,
    nan,
    positive_float,
    softmax_scale,
    store_rounded,
    wide,
)
from normfast._kernels.ranking import CHUNK, EVERY_ID, MASSES, MAXIMA, SUMS, keeps, summaries

MASS_ERROR = tl.constexpr(2e-5)  # bounds an fp32 mass's error. Closer calls are made in fp64.


@triton.jit
def race(weights: tl.tensor, entrants: tl.tensor, stream: tl.tuple, number: tl.tensor) -> tl.tuple:
    """Gumbel-max, as weight / Exp(1): the best score, and the lowest entrant that has it."""
    seed, step = stream
    zero = tl.zeros(entrants.shape, tl.uint32)
    counter = (entrants // 4).to(tl.uint32), zero + number.to(tl.uint32)
    low, high = zero + step.to(tl.uint32), zero + (step >> 32).to(tl.uint32)
    w0, w1, w2, w3 = tl.philox(seed, counter[0], counter[1], low, high)
    odd = entrants % 2 == 1
    word = tl.where(entrants % 4 < 2, tl.where(odd, w1, w0), tl.where(odd, w3, w2))
    u = tl.minimum((word.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    scores = weights / (-tl.log(1 - u.to(tl.float64))).to(tl.float32)
    top = tl.max(scores, 0)
    return top, tl.min(tl.where(scores == top, entrants, EVERY_ID), 0)


@triton.jit
def weigh(
    row: tl.tuple, softmax: tl.tuple, logit: tl.tensor, last_id: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """Set each chunk's mass to that of its tokens within the cutoff, and return the total."""
    top, scale = softmax
    whole = (logit == -FLT_MAX) & (last_id == EVERY_ID)
    tl.debug_barrier()  # the last masses have been read
    total, first = wide(0), 0
    while first < row[3]:
        c = tl.arange(0, CHUNK) + first
        fade = tl.exp2((summaries(row, MAXIMA, c, -INF) - top) * scale)
        masses = tl.where(whole, summaries(row, SUMS, c, 0.0) * fade, 0.0)
        tl.store(ranking.slots(row, MASSES, c), masses, c < row[3])
        total += tl.sum(masses.to(tl.float64), 0)
        first += CHUNK
    if not whole:
        count, at = ranking.list_chunks(row, logit), 0
        while at < count:
            listed, ids, x = ranking.read_listed(row, at, count, TILE)
            sums = tl.sum(
                tl.where(keeps(logit, last_id, x, ids), tl.exp2((x - top) * scale), 0.0), 1
            )
            tl.store(ranking.slots(row, MASSES, listed), sums, listed < row[3])
            total += tl.sum(sums.to(tl.float64), 0)
            at += TILE
    tl.debug_barrier()
    return total


@triton.jit
def propose(
    row: tl.tuple,
    softmax: tl.tuple,
    logit: tl.tensor,
    last_id: tl.tensor,
    stream: tl.tuple,
    attempt: tl.tensor,
) -> tl.tensor:
    """A token within the cutoff, whose masses have been set: a chunk, and then a token of it."""
    lanes = tl.arange(0, CHUNK)
    best, chunk, first = tl.zeros([], tl.float32), 0, 0
    while first < row[3]:
        masses = summaries(row, MASSES, lanes + first, 0.0)
        score, winner = race(masses, lanes + first, stream, 2 * attempt)
        chunk = tl.where(score > best, winner, chunk)
        best = tl.maximum(best, score)
        first += CHUNK
    ids = chunk * CHUNK + lanes
    x = ranking.read(row, ids, ids < row[2])
    weights = tl.where(keeps(logit, last_id, x, ids), tl.exp2((x - softmax[0]) * softmax[1]), 0.0)
    return chunk * CHUNK + race(weights, lanes, stream, 2 * attempt + 1)[1]


@triton.jit
def at_most_above(row: tl.tuple, softmax: tl.tuple, logit: tl.tensor) -> tl.tensor:
    """The mass of the chunks that reach a token's logit, less its own."""
    mass, first = -tl.exp2((logit - softmax[0]) * softmax[1]).to(tl.float64), 0
    while first < row[3]:
        c = tl.arange(0, CHUNK) + first
        reaching = summaries(row, MAXIMA, c, -INF) >= logit
        mass += tl.sum(tl.where(reaching, summaries(row, MASSES, c, 0.0), 0.0).to(tl.float64), 0)
        first += CHUNK
    return mass


@triton.jit
def argmax(row: tl.tuple, top: tl.tensor) -> tl.tensor:
    ranking.list_chunks(row, top)
    _, ids, x = ranking.read_listed(row, 0, 1, 1)
    return tl.min(tl.where(x == top, ids, EVERY_ID))


@triton.jit
def draw_truncated(
    row: tl.tuple, softmax: tl.tuple, filters: tl.tuple, stream: tl.tuple, TILE: tl.constexpr
) -> tl.tensor:
    top, top_p = softmax[0], filters[2]
    floor = ranking.top_k_floor(row, top, filters[1], TILE)
    logit = tl.maximum(floor, ranking.min_p_floor(top, filters))
    last_id = tl.full([], EVERY_ID, tl.int32)
    total = weigh(row, softmax, floor, last_id, TILE)
    if logit > floor:
        weigh(row, softmax, logit, last_id, TILE)
    surely_in, surely_out = (top_p - MASS_ERROR) * total, (top_p + MASS_ERROR) * total
    attempt, token = tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    rejected = tl.full([], 1, tl.int1)
    while rejected:
        token = propose(row, softmax, logit, last_id, stream, attempt)
        logit, last_id = ranking.read(row, token, token >= 0), token - 1
        rejected = (top_p < 1) & (at_most_above(row, softmax, logit) >= surely_in)
        if rejected:
            above = weigh(row, softmax, logit, last_id, TILE)
            rejected = (above > 0) & (above >= surely_in)
            if rejected & (above <= surely_out):
                edge, edge_id = ranking.top_p_cutoff(row, top, filters, floor, TILE)
                rejected = not keeps(edge, edge_id, logit, token)
        attempt += 1
    return token


@triton.jit
def draw(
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
    seeds: tl.tensor,
    step: tl.int64,
    device_step: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    r = tl.program_id(0).to(tl.int64)
    row = ranking.open_row(logits, row_stride, col_stride, vocab, scratch, r)
    filters = ranking.open_filters(per_row, temperature, top_k, top_p, min_p, r)
    top = ranking.row_max(row)
    token, logprob = tl.full([], -1, tl.int32), nan()
    if ranking.is_valid(filters, top):
        softmax = top, softmax_scale(filters[0])
        if (filters[0] == 0) | (filters[2] == 0):
            token = argmax(row, top)
        else:
            at = tl.load(device_step) if device_step is not None else tl.cast(step, tl.int64)
            token = draw_truncated(row, softmax, filters, (tl.load(seeds + r), at), TILE)
        if logprobs is not None:
            gap = ranking.read(row, token, token >= 0).to(tl.float64) - top.to(tl.float64)
            total = weigh(row, softmax, tl.full([], -FLT_MAX, tl.float32), EVERY_ID, TILE)
            logprob = tl.where(filters[0] > 0, gap / filters[0] - tl.log(total), 0).to(tl.float32)
    tl.store(tokens + r, token)
    if logprobs is not None:
        tl.store(logprobs + r, logprob)


@triton.jit
def find_cutoff(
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
    at_least: tl.tensor,
    edges: tl.tensor,
    last_ids: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """A NaN edge marks a row with no distribution."""
    r = tl.program_id(0).to(tl.int64)
    row = ranking.open_row(logits, row_stride, col_stride, vocab, scratch, r)
    filters = ranking.open_filters(per_row, temperature, top_k, top_p, min_p, r)
    top = ranking.row_max(row)
    edge, last_id = nan(), tl.full([], EVERY_ID, tl.int32)
    if ranking.is_valid(filters, top):
        edge = tl.full([], INF, tl.float32)
        if (filters[0] > 0) & (filters[2] > 0):
            k = tl.where(filters[1] > 0, tl.maximum(filters[1], wide(0) + at_least), 0)
            floor = ranking.top_k_floor(row, top, k, TILE)
            edge = tl.maximum(floor, ranking.min_p_floor(top, filters))
            if filters[2] < 1:
                nucleus, nucleus_id = ranking.top_p_cutoff(row, top, filters, floor, TILE)
                last_id = tl.where(nucleus >= edge, nucleus_id, last_id)
                edge = tl.maximum(edge, nucleus)
        if (edge == INF) | (at_least > 1):
            least, least_id = ranking.best(row, top, at_least, TILE)
            last_id = tl.where(keeps(edge, last_id, least, least_id), last_id, least_id)
            edge = tl.minimum(edge, least)
    tl.store(edges + r, edge)
    tl.store(last_ids + r, last_id)


@triton.jit
def mask(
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
    edges: tl.tensor,
    last_ids: tl.tensor,
    out: tl.tensor,
    largest: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    r, c = ranking.tile_of_grid(vocab, TILE)
    row = ranking.open_row(logits, row_stride, col_stride, vocab, scratch, r)
    given = ranking.open_filters(per_row, temperature, top_k, top_p, min_p, r)[0]
    edge, ids = tl.load(edges + r), c[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    x = ranking.read(row, ids, (summaries(row, MAXIMA, c, -INF) >= edge)[:, None])
    divisor = tl.full(x.shape, tl.where(given > 0, positive_float(given), 1.0), tl.float32)
    scaled = tl.minimum(tl.maximum(tl.div_rn(x, divisor), -largest), largest)
    kept = keeps(edge, tl.load(last_ids + r), x, ids) & (x > -INF)
    result = tl.where(kept, scaled, tl.where(edge == edge, -INF, nan()))
    store_rounded(out + r * vocab + ids, result, ids < vocab)
