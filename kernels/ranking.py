"""Where top-k and top-p cut a row of logits, found without sorting it. It follows ranking.cuh.

`summarize` reads the logits once, spread over many programs. A program to a row then lists the
chunks that reach its cutoff, and reads only those again.

A `row` is (logits, their stride, V, the number of chunks, scratch). The scratch holds four values
for each chunk: its maximum, its sum of exponentials, the sampler's mass, and an entry of the list.
A cutoff is (logit, last id): it keeps the higher logits, and the equal ones up to that id.
"""

import triton
import triton.language as tl

from normfast._kernels.convert import FLT_MAX, INF, LOG2E, positive_float, softmax_scale, wide

CHUNK = tl.constexpr(256)
EVERY_ID = tl.constexpr(2**31 - 1)
MAXIMA, SUMS, MASSES, LIST = (tl.constexpr(i) for i in range(4))
# What a select weighs: chunks by their maxima, tokens by logit, their mass in fp64 or roughly
# in fp32, or ties by id.
BY_CHUNK, BY_TOKEN, BY_MASS, BY_ROUGH_MASS, BY_ID = (tl.constexpr(i) for i in range(5))


@triton.jit
def open_row(
    logits: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    vocab: tl.tensor,
    scratch: tl.tensor,
    r: tl.tensor,
) -> tl.tuple:
    chunks = (vocab + CHUNK - 1) // CHUNK
    return logits + r * row_stride, col_stride, vocab, chunks, scratch + r * 4 * chunks


@triton.jit
def open_filters(
    per_row: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    r: tl.tensor,
) -> tl.tuple:
    if per_row is not None:
        at = per_row + 4 * r
        filters = tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3)
    else:
        filters = wide(temperature), wide(top_k), wide(top_p), wide(min_p)
    return filters


@triton.jit
def is_valid(filters: tl.tuple, top: tl.tensor) -> tl.tensor:
    temperature, top_k, top_p, min_p = filters
    ranges = (temperature >= 0) & (temperature < INF) & (top_k >= 0) & (top_p >= 0) & (top_p <= 1)
    return ranges & (min_p >= 0) & (min_p <= 1) & (tl.abs(top) < INF)


@triton.jit
def tile_of_grid(vocab: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """The row and the [TILE] chunks of a program that has one tile."""
    tiles = (vocab + TILE * CHUNK - 1) // (TILE * CHUNK)
    program = tl.program_id(0)
    return (program // tiles).to(tl.int64), program % tiles * TILE + tl.arange(0, TILE)


@triton.jit
def slots(row: tl.tuple, kind: tl.constexpr, c: tl.tensor) -> tl.tensor:
    return row[4] + kind * row[3] + c


@triton.jit
def summaries(row: tl.tuple, kind: tl.constexpr, c: tl.tensor, other: tl.tensor) -> tl.tensor:
    return tl.load(slots(row, kind, c), c < row[3], other)


@triton.jit
def read(row: tl.tuple, ids: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """fp32 logits, with -inf where there are none."""
    mask = mask & (ids < row[2])
    return tl.where(mask, tl.load(row[0] + ids.to(tl.int64) * row[1], mask).to(tl.float32), -INF)


@triton.jit
def summarize(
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
    TILE: tl.constexpr,
) -> None:
    r, c = tile_of_grid(vocab, TILE)
    row = open_row(logits, row_stride, col_stride, vocab, scratch, r)
    scale = softmax_scale(open_filters(per_row, temperature, top_k, top_p, min_p, r)[0])
    ids = c[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    x = read(row, ids, ids < vocab)
    top = tl.max(tl.where(x == x, x, INF), 1)  # a NaN counts as +inf, which spoils a row as well
    total = tl.sum(tl.exp2((x - tl.maximum(top, -FLT_MAX)[:, None]) * scale), 1)
    tl.store(slots(row, MAXIMA, c), top, c < row[3])
    tl.store(slots(row, SUMS, c), total, c < row[3])


@triton.jit
def row_max(row: tl.tuple) -> tl.tensor:
    top, first = tl.full([], -INF, tl.float32), 0
    while first < row[3]:
        top = tl.maximum(top, tl.max(summaries(row, MAXIMA, tl.arange(0, CHUNK) + first, -INF), 0))
        first += CHUNK
    return top


@triton.jit
def list_chunks(row: tl.tuple, floor: tl.tensor) -> tl.tensor:
    """List the chunks that reach `floor`, in order, and return their number."""
    tl.debug_barrier()  # the last list has been read
    count, first = 0, 0
    while first < row[3]:
        c = tl.arange(0, CHUNK) + first
        live = (summaries(row, MAXIMA, c, -INF) >= floor) & (c < row[3])
        tl.store(
            slots(row, LIST, count + tl.cumsum(live.to(tl.int32), 0) - 1), c.to(tl.float32), live
        )
        count += tl.sum(live.to(tl.int32), 0)
        first += CHUNK
    tl.debug_barrier()
    return count


@triton.jit
def read_listed(row: tl.tuple, first: tl.tensor, count: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """A tile of the list: its chunks, and [TILE, CHUNK] ids and logits. Spare ids are V or more."""
    at = tl.arange(0, TILE) + first
    c = tl.where(at < count, tl.load(slots(row, LIST, at), at < count, 0.0).to(tl.int32), row[3])
    ids = c[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    return c, ids, read(row, ids, ids < row[2])


@triton.jit
def keeps(logit: tl.tensor, last_id: tl.tensor, x: tl.tensor, ids: tl.tensor) -> tl.tensor:
    return (x > logit) | ((x == logit) & (ids <= last_id))


@triton.jit
def spare_bits(row: tl.tuple) -> tl.tensor:
    """Keys leave out the bits that the dtype lacks, which spares a select half its passes."""
    dtype: tl.constexpr = row[0].dtype.element_ty
    return 16 * (dtype == tl.bfloat16) + 13 * (dtype == tl.float16)


@triton.jit
def to_key(row: tl.tuple, x: tl.tensor) -> tl.tensor:
    """Floats as integers in the same order, with -0 and +0 as one."""
    word = x.to(tl.int32, bitcast=True)
    size = (word & 0x7FFFFFFF) >> spare_bits(row)
    return tl.where(word < 0, -size, size)


@triton.jit
def from_key(row: tl.tuple, key: tl.tensor) -> tl.tensor:
    size = (tl.abs(key) << spare_bits(row)).to(tl.float32, bitcast=True)
    return tl.where(key < 0, -size, size)


@triton.jit
def tally(
    row: tl.tuple, items: tl.tuple, pivots: tl.tuple, BY: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """For each of three pivots, the fp64 weight of the items whose key reaches it.

    `items` is (their number of chunks, the row's maximum, an fp64 scale, the logit of the ties).
    """
    count, top, scale, tie = items
    a, b, c, first = wide(0), wide(0), wide(0), 0
    while first < count:
        if BY == BY_CHUNK:
            ids = tl.arange(0, CHUNK) + first
            x, present = summaries(row, MAXIMA, ids, -INF), ids < count
            first += CHUNK
        else:
            _, ids, x = read_listed(row, first, count, TILE)
            present = ids < row[2]
            first += TILE
        keys = to_key(row, x)
        if BY == BY_ID:
            keys, present = -ids, present & (x == tie)
        if BY == BY_MASS:
            weights = tl.exp2((x.to(tl.float64) - top.to(tl.float64)) * scale)
        elif BY == BY_ROUGH_MASS:
            weights = tl.exp2((x - top) * positive_float(scale))
        else:
            weights = present.to(tl.int32)
        a += tl.sum(tl.where(keys >= pivots[0], weights, 0)).to(tl.float64)
        b += tl.sum(tl.where(keys >= pivots[1], weights, 0)).to(tl.float64)
        c += tl.sum(tl.where(keys >= pivots[2], weights, 0)).to(tl.float64)
    return a, b, c


@triton.jit
def cross(
    row: tl.tuple,
    items: tl.tuple,
    low: tl.tensor,
    high: tl.tensor,
    target: tl.tensor,
    BY: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The highest key in [low, high] at which the running weight reaches `target`, by quarters."""
    lo, hi = low.to(tl.int64), high.to(tl.int64)
    while lo < hi:
        step = (hi - lo + 4) // 4
        p0 = hi - step + 1
        p1, p2 = tl.maximum(p0 - step, lo), tl.maximum(p0 - 2 * step, lo)
        a, b, c = tally(row, items, (p0.to(tl.int32), p1.to(tl.int32), p2.to(tl.int32)), BY, TILE)
        hi = tl.where(a >= target, hi, tl.where(b >= target, p0, tl.where(c >= target, p1, p2)) - 1)
        lo = tl.where(a >= target, p0, tl.where(b >= target, p1, tl.where(c >= target, p2, lo)))
    return lo.to(tl.int32)


@triton.jit
def kth(row: tl.tuple, top: tl.tensor, k: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """The k-th best logit, and the items listed. If k chunks reach a bound then so do k tokens."""
    low, high = to_key(row, tl.full([], -INF, tl.float32)), to_key(row, top)
    if k < row[3]:
        low = cross(row, (row[3], top, wide(0), top), low, high, k, BY_CHUNK, TILE)
    items = list_chunks(row, from_key(row, low)), top, wide(0), top
    return from_key(row, cross(row, items, low, high, k, BY_TOKEN, TILE)), items


@triton.jit
def last_tie(
    row: tl.tuple,
    items: tl.tuple,
    logit: tl.tensor,
    above: tl.tensor,
    through: tl.tensor,
    each: tl.tensor,
    target: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The id at which the tokens that equal `logit` bring the running weight to `target`.

    That weight is `above` before them and `through` after them, and they weigh `each`.
    """
    count, top, scale, _ = items
    wanted = tl.maximum(tl.ceil((target - above) / each), wide(1))
    last_id = tl.full([], EVERY_ID, tl.int32)
    if wanted + 0.5 < (through - above) / each:
        ties, zero = (count, top, scale, logit), tl.zeros([], tl.int32)
        last_id = -cross(row, ties, zero - row[2], zero, wanted, BY_ID, TILE)
    return last_id


@triton.jit
def best(row: tl.tuple, top: tl.tensor, n: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """The cutoff of exactly the n best tokens, with those at -inf if need be. n is at most V."""
    logit, items = kth(row, top, wide(0) + n, TILE)
    key = to_key(row, logit)
    above, through, _ = tally(row, items, (key + 1, key, key), BY_TOKEN, TILE)
    return logit, last_tie(row, items, logit, above, through, wide(1), wide(0) + n, TILE)


@triton.jit
def top_k_floor(row: tl.tuple, top: tl.tensor, k: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """The lowest logit that top-k keeps. No filter if k is 0."""
    floor = tl.full([], -FLT_MAX, tl.float32)
    if (k > 0) & (k < row[2]):
        floor = tl.maximum(floor, kth(row, top, k, TILE)[0])
    return floor


@triton.jit
def min_p_floor(top: tl.tensor, filters: tl.tuple) -> tl.tensor:
    edge = tl.maximum(top.to(tl.float64) + filters[0] * tl.log(filters[3]), wide(-FLT_MAX))
    near = edge.to(tl.float32)
    higher = near.to(tl.int32, bitcast=True) + tl.where(near < 0, -1, 1)
    return tl.where(near.to(tl.float64) < edge, higher.to(tl.float32, bitcast=True), near)


@triton.jit
def top_p_cutoff(
    row: tl.tuple, top: tl.tensor, filters: tl.tuple, floor: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    """The fewest tokens from `floor` up that hold the share p of their mass.

    Most GPUs are slow in fp64. So the search is in fp32, and one pass in fp64 confirms its result.
    Only if rounding has misled it is the search made again, in fp64.
    """
    scale = tl.minimum(wide(LOG2E) / filters[0], wide(1e308))
    items = list_chunks(row, floor), top, scale, top
    low, high = to_key(row, floor), to_key(row, top)
    rough = filters[2] * tally(row, items, (low, low, low), BY_ROUGH_MASS, TILE)[0]
    key = cross(row, items, low, high, rough, BY_ROUGH_MASS, TILE)
    total, above, through = tally(row, items, (low, key + 1, key), BY_MASS, TILE)
    target = filters[2] * total
    if (above >= target) | (through < target):
        key = cross(row, items, low, high, target, BY_MASS, TILE)
        above, through, _ = tally(row, items, (key + 1, key, key), BY_MASS, TILE)
    logit = from_key(row, key)
    each = tl.exp2((logit.to(tl.float64) - top.to(tl.float64)) * scale)
    return logit, last_tie(row, items, logit, above, through, each, target, TILE)
