"""What a decoding step does between its matrix products, in three programs that compute in fp32.

A norm is five arguments: its weight, bias, epsilon, offset and whether it subtracts the mean, as
`Norm` in normfast/ops/blocks.py has them. With no weight there is no norm.
"""

import triton
import triton.language as tl

from normfast._kernels.convert import store_rounded


@triton.jit
def _mean(x: tl.tensor, dim: tl.tensor, run: tl.tensor) -> tl.tensor:
    by_head = tl.sum(x, 1, keep_dims=True)
    return tl.where(run == dim, by_head, tl.sum(by_head)) / run


@triton.jit
def _normalize(
    x: tl.tensor,
    inside: tl.tensor,
    dim: tl.tensor,
    run: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.tensor,
    offset: tl.tensor,
    subtracts_mean: tl.tensor,
) -> tl.tensor:
    """Normalise heads of `dim` values, each alone if `run` is `dim`, and otherwise all as one."""
    if weight is not None:
        if subtracts_mean:
            x = tl.where(inside, x - _mean(x, dim, run), 0.0)
        heads = tl.where(run == dim, 0, tl.arange(0, x.shape[0]))
        columns = heads[:, None] * dim + tl.arange(0, x.shape[1])[None, :]
        gain = offset + tl.load(weight + columns, inside, 0.0).to(tl.float32)
        x *= tl.rsqrt(_mean(x * x, dim, run) + epsilon) * gain
        if bias is not None:
            x += tl.load(bias + columns, inside, 0.0).to(tl.float32)
    return x


@triton.jit
def add_and_normalize(
    hidden: tl.tensor,
    update: tl.tensor,
    out: tl.tensor,
    dim: tl.tensor,
    scale: tl.tensor,
    update_weight: tl.tensor,
    update_bias: tl.tensor,
    update_epsilon: tl.tensor,
    update_offset: tl.tensor,
    update_subtracts_mean: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.tensor,
    offset: tl.tensor,
    subtracts_mean: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """A program adds one token's update to its state, and writes the next product's input."""
    columns = tl.arange(0, DIM)[None, :]
    cells, inside = tl.program_id(0).to(tl.int64) * dim + columns, columns < dim
    x = tl.load(hidden + cells, inside, 0.0)
    if update is not None:
        x += scale * _normalize(
            tl.load(update + cells, inside, 0.0).to(tl.float32),
            inside,
            dim,
            dim,
            update_weight,
            update_bias,
            update_epsilon,
            update_offset,
            update_subtracts_mean,
        )
        tl.store(hidden + cells, x, inside)
    x = _normalize(x, inside, dim, dim, weight, bias, epsilon, offset, subtracts_mean)
    store_rounded(out + cells, x, inside)


@triton.jit
def _rotate(x: tl.tensor, rotations: tl.tensor, position: tl.tensor, pairs: tl.tensor) -> tl.tensor:
    """Rotate each head's element d with its element d + pairs. Later elements stay as they are."""
    d = tl.arange(0, x.shape[1])[None, :]
    is_first, turns = d < pairs, d < 2 * pairs
    pair = tl.where(is_first, d, d - pairs)
    cosines = rotations + position * 2 * pairs + pair
    cos, sin = tl.load(cosines, turns, 1.0), tl.load(cosines + pairs, turns, 0.0)
    partner = tl.gather(x, tl.broadcast_to(tl.where(is_first, d + pairs, pair), x.shape), 1)
    return x * cos + partner * tl.where(is_first, -sin, sin)


@triton.jit
def rotate_and_store(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    row_stride: tl.tensor,
    kv_stride: tl.tensor,
    head_stride: tl.tensor,
    out: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    dim: tl.tensor,
    rotations: tl.tensor,
    positions: tl.tensor,
    pairs: tl.tensor,
    q_run: tl.tensor,
    q_weight: tl.tensor,
    q_bias: tl.tensor,
    q_epsilon: tl.tensor,
    q_offset: tl.tensor,
    q_subtracts_mean: tl.tensor,
    k_run: tl.tensor,
    k_weight: tl.tensor,
    k_bias: tl.tensor,
    k_epsilon: tl.tensor,
    k_offset: tl.tensor,
    k_subtracts_mean: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """A program writes one token's queries to `out`, and its keys and values to its slot."""
    token, d = tl.program_id(0).to(tl.int64), tl.arange(0, DIM)[None, :]
    head, kv_head = tl.arange(0, HEADS)[:, None], tl.arange(0, KV_HEADS)[:, None]
    in_q, in_kv = (head < heads) & (d < dim), (kv_head < kv_heads) & (d < dim)
    query = tl.load(q + token * row_stride + head * head_stride + d, in_q, 0.0).to(tl.float32)
    given = token * kv_stride + kv_head * head_stride + d
    key, value = tl.load(k + given, in_kv, 0.0).to(tl.float32), tl.load(v + given, in_kv)
    query = _normalize(
        query, in_q, dim, q_run, q_weight, q_bias, q_epsilon, q_offset, q_subtracts_mean
    )
    key = _normalize(
        key, in_kv, dim, k_run, k_weight, k_bias, k_epsilon, k_offset, k_subtracts_mean
    )
    if rotations is not None:
        position = tl.load(positions + token)
        query = _rotate(query, rotations, position, pairs)
        key = _rotate(key, rotations, position, pairs)
    tl.store(out + (token * heads + head) * dim + d, query, in_q)
    cells = (tl.load(slots + token) * kv_heads + kv_head) * dim + d
    store_rounded(keys + cells, key, in_kv)
    store_rounded(values + cells, value.to(tl.float32), in_kv)


@triton.jit
def activate(
    gate: tl.tensor,
    up: tl.tensor,
    row_stride: tl.tensor,
    out: tl.tensor,
    dim: tl.tensor,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write activation(gate) * up, or the activation alone. ACTIVATION is an `Activation`."""
    program, blocks = tl.program_id(0), tl.cdiv(dim, BLOCK)
    token, columns = (
        (program // blocks).to(tl.int64),
        program % blocks * BLOCK + tl.arange(0, BLOCK),
    )
    cells, inside = token * row_stride + columns, columns < dim
    x = tl.load(gate + cells, inside, 0.0).to(tl.float32)
    if ACTIVATION == 0:
        x *= tl.sigmoid(x)
    elif ACTIVATION == 1:
        x *= 0.5 + 0.5 * tl.erf(0.7071067811865476 * x)
    else:  # (1 + tanh(y)) / 2 is sigmoid(2y)
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    if up is not None:
        x *= tl.load(up + cells, inside, 0.0).to(tl.float32)
    store_rounded(out + token * dim + columns, x, inside)
