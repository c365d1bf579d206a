"""The reference implementation of a transformer's blocks, in plain torch."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from normfast.ops.blocks import Activation, Attention, Blocks, Buffers, Mlp, Norm, Projections
from normfast.ops.quantized import QuantizedWeight, Weight, rounded_inputs

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.SILU: functional.silu,
    Activation.GELU: functional.gelu,
    Activation.GELU_TANH: partial(functional.gelu, approximate="tanh"),
}


def product(x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    """Return x @ weight.T + bias in fp32. x is first rounded as the weight's format requires."""
    if isinstance(weight, QuantizedWeight):
        x, weight = rounded_inputs(x), weight.unpacked()
    elif weight.dtype == torch.bfloat16:
        x = x.bfloat16()
    out = x.float() @ weight.float().T
    return out if bias is None else out + bias


def _project(x: Tensor, layers: Projections) -> Tensor:
    outputs = []
    for weight, bias, adapters in layers:
        updates = (scale * product(product(x, down), up) for down, up, scale in adapters)
        outputs.append(sum(updates, product(x, weight, bias)))
    return torch.cat(outputs, 1)


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    runs = x.reshape(len(x), -1, len(norm.weight))
    if norm.subtracts_mean:
        runs = runs - runs.mean(-1, keepdim=True)
    runs = runs * (runs.square().mean(-1, keepdim=True) + norm.epsilon).rsqrt()
    runs = runs * (norm.offset + norm.weight.float())
    return (runs if norm.bias is None else runs + norm.bias).flatten(1)


def rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    cos, sin = rotation[:, None].chunk(2, -1)
    pairs = cos.shape[-1]
    a, b, rest = heads.split([pairs, pairs, heads.shape[-1] - 2 * pairs], -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)


def _queries_keys_values(x: Tensor, layer: Attention, rotation: Tensor | None) -> list[Tensor]:
    qkv = _project(normalize(x, layer.before), layer.qkv)
    if layer.qkv_by_head:
        qkv = qkv.unflatten(1, (layer.heads, 3, -1)).transpose(1, 2).flatten(1)
    q, k, v = qkv.split([layer.heads * layer.dim, *[layer.kv_heads * layer.dim] * 2], 1)
    q, k = normalize(q, layer.query_norm), normalize(k, layer.key_norm)
    if rotation is not None:
        q, k = (rotate(y.unflatten(1, (-1, layer.dim)), rotation).flatten(1) for y in (q, k))
    return [q, k, v]


def _attend(queries: Tensor, keys: Tensor, values: Tensor, layer: Attention) -> Tensor:
    """Attend from a row's last tokens to all its keys and values."""
    q = queries.unflatten(1, (layer.kv_heads, -1, layer.dim))
    k, v = (x.float().unflatten(1, (layer.kv_heads, -1)) for x in (keys, values))
    scores = torch.einsum("qkgd,lkd->kgql", q, k) * layer.scale
    if layer.softcap:
        scores = layer.softcap * (scores / layer.softcap).tanh()
    places = torch.arange(len(k), device=k.device)
    behind = places[-len(q) :, None] - places
    visible = (behind >= 0) & (behind < (layer.window or len(k)))
    weights = scores.where(visible, -torch.inf).softmax(-1)
    return torch.einsum("kgql,lkd->qkgd", weights, v).flatten(1)


def _feed_forward(x: Tensor, mlp: Mlp) -> Tensor:
    inner, activate = _project(normalize(x, mlp.before), mlp.up), ACTIVATIONS[mlp.activation]
    if mlp.gated:
        gate, up = inner.chunk(2, 1)
        inner = activate(gate) * up
    else:
        inner = activate(inner)
    return normalize(_project(inner, mlp.down), mlp.after)


def run_blocks(
    model: Blocks,
    buffers: Buffers,
    hidden: Tensor,
    slots: Tensor,
    lengths: Tensor,
    counts: Tensor | None = None,
    *,
    positions: Tensor | None = None,
    new_slots: Tensor | None = None,
    every_token: bool = False,
) -> Tensor:
    """Do what `RunBlocks` describes."""
    counts = torch.ones_like(lengths) if counts is None else counts
    places = torch.arange(slots.shape[1], device=slots.device).expand_as(slots)
    is_new = (places < lengths[:, None]) & (places >= (lengths - counts)[:, None])
    positions = places[is_new] if positions is None else positions
    new_slots = slots[is_new] if new_slots is None else new_slots
    rows = [row[:length] for row, length in zip(slots, lengths, strict=True)]
    for index, (layer, mlp, parallel, residual_scale) in enumerate(model.blocks):
        keys, values = buffers.cache[2 * index : 2 * index + 2]
        rotation = buffers.rotations[layer.rotation][positions] if layer.rotation >= 0 else None
        q, k, v = _queries_keys_values(hidden, layer, rotation)
        keys[new_slots], values[new_slots] = k.to(keys.dtype), v.to(values.dtype)
        by_row = zip(q.split(counts.tolist()), rows, strict=True)
        mixed = torch.cat([_attend(own, keys[row], values[row], layer) for own, row in by_row])
        attended = hidden + residual_scale * normalize(_project(mixed, layer.out), layer.after)
        hidden = attended + residual_scale * _feed_forward(hidden if parallel else attended, mlp)
        if buffers.kept is not None and index + 1 == buffers.kept_blocks:
            buffers.kept[new_slots] = hidden.to(buffers.kept.dtype)
    return normalize(hidden if every_token else hidden[counts.cumsum(0) - 1], model.final_norm)
