"""A decoding step of a transformer's blocks on a GPU: cuBLAS's products, and Triton between them.

A Llama block takes seven products, one or two launches of attention, and four fused launches: two
that add to the residual and normalise it, one that rotates and writes the KV cache, and the gate.
With `compare`, each of those launches is compared with its reference, on the same inputs.
"""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from normfast.ops import backend, reference_blocks
from normfast.ops.blocks import (
    Activation,
    Attention,
    Blocks,
    Buffers,
    Mlp,
    Norm,
    Projection,
    Projections,
)
from normfast.ops.first_use import Fallbacks, first_line, require_close
from normfast.ops.reference import Scoring

FUSED, PACKED = "its fused step", "the packed way"
_BLOCK = 1024  # values that a program of the gate takes
_NO_NORM = None, None, 0.0, 0.0, 0


def _launch(name: str, programs: int, *arguments: Any, **constants: Any) -> None:
    kernel = getattr(importlib.import_module("normfast._kernels.step"), name)
    importlib.import_module("normfast.ops.triton").launch(kernel, programs, *arguments, **constants)


@functools.cache
def _import_failure() -> str | None:
    try:
        importlib.import_module("normfast._kernels.step")
    except Exception as error:  # a missing module, or a version of Triton that is too old
        return first_line(error)
    return None


@functools.cache
def fallbacks(device: torch.device) -> Fallbacks:
    return Fallbacks(device, [FUSED, PACKED])


def unavailable(device: torch.device) -> str | None:
    """Say why `run_step` cannot run on `device`, if it cannot."""
    if not backend.candidates(device) or backend.select(device).name == "reference":
        return "it has no fused back end"
    return _import_failure() or fallbacks(device).failure


def _power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _arguments(norm: Norm | None) -> tuple[Any, ...]:
    if norm is None:
        return _NO_NORM
    return norm.weight, norm.bias, float(norm.epsilon), float(norm.offset), int(norm.subtracts_mean)


def _dense(weight: Any) -> Tensor:
    assert isinstance(weight, Tensor), "quantised weights run on a CPU"
    return weight


def _project(x: Tensor, layers: Projections) -> list[Tensor]:
    outputs = []
    for weight, bias, adapters in layers:
        out = functional.linear(x, _dense(weight), bias)
        for down, up, scale in ((_dense(a), _dense(b), scale) for a, b, scale in adapters):
            low = functional.linear(x.to(down.dtype), down)
            if low.dtype == out.dtype:
                out.addmm_(low, up.T, alpha=scale)
            else:
                out.add_(functional.linear(low, up), alpha=scale)
        outputs.append(out)
    return outputs


def _activate(parts: list[Tensor], activation: Activation, compare: bool) -> Tensor:
    """Activate the first of the [N, dim] parts, and multiply by any second."""
    gate, up = parts if len(parts) == 2 else (parts[0], None)
    (tokens, dim), out = gate.shape, gate.new_empty(gate.shape)
    inputs = gate, up, gate.stride(0), out, dim
    programs = tokens * -(-dim // _BLOCK)
    _launch("activate", programs, *inputs, ACTIVATION=int(activation), BLOCK=_BLOCK)
    if compare:
        factor = 1 if up is None else up.float()
        expected = reference_blocks.ACTIVATIONS[activation](gate.float()) * factor
        require_close("activate", out, expected)
    return out


def _feed_forward(x: Tensor, mlp: Mlp, compare: bool) -> Tensor:
    parts = _project(x, mlp.up)
    if mlp.gated and len(parts) == 1:
        parts = list(parts[0].chunk(2, 1))
    return _project(_activate(parts, mlp.activation, compare), mlp.down)[0]


def _heads(parts: list[Tensor], layer: Attention) -> list[Tensor]:
    """Return views of the queries, keys and values, each as [N, heads, dim]."""
    if layer.qkv_by_head:
        return list(parts[0].unflatten(1, (-1, 3, layer.dim)).unbind(2))
    heads = [x.unflatten(1, (-1, layer.dim)) for x in parts]
    if len(heads) == 1:
        return list(heads[0].split([layer.heads, layer.kv_heads, layer.kv_heads], 1))
    return heads


def _rotate_and_store(
    heads: list[Tensor],
    layer: Attention,
    stored: list[Tensor],
    slots: Tensor,
    rotations: Tensor | None,
    positions: Tensor,
) -> Tensor:
    """Write the tokens' keys and values to their `slots`, and return their fp32 queries."""
    q, k, v = heads
    out = q.new_empty(q.shape, dtype=torch.float32)
    norms = (layer.query_norm, layer.key_norm)
    _launch(
        *("rotate_and_store", len(q), q, k, v, q.stride(0), k.stride(0), q.stride(1)),
        *(out, *stored, slots, layer.heads, layer.kv_heads, layer.dim),
        *(rotations, positions, 0 if rotations is None else rotations.shape[1] // 2),
        *(x for norm in norms for x in (len(norm.weight) if norm else 0, *_arguments(norm))),
        HEADS=_power_of_2(layer.heads),
        KV_HEADS=_power_of_2(layer.kv_heads),
        DIM=_power_of_2(layer.dim),
        num_warps=8,
    )
    return out


def _compare_rotation(
    heads: list[Tensor], layer: Attention, rotations: Tensor | None, positions: Tensor
) -> None:
    """Launch on a small cache of its own, in which a stray write shows and does no harm."""
    q, k, v = (x.float() for x in heads)
    q = reference_blocks.normalize(q.flatten(1), layer.query_norm).view(q.shape)
    k = reference_blocks.normalize(k.flatten(1), layer.key_norm).view(k.shape)
    if rotations is not None:
        q, k = (reference_blocks.rotate(x, rotations[positions]) for x in (q, k))
    slots = 2 * torch.arange(len(q), 0, -1, device=q.device) - 1
    stored = [x.new_zeros(2 * len(x) + 1, *x.shape[1:]) for x in heads[1:]]
    queries = _rotate_and_store(heads, layer, stored, slots, rotations, positions)
    require_close("rotate_and_store", queries, q)
    for ours, new in zip(stored, (k, v), strict=True):
        expected = new.new_zeros(ours.shape).index_copy_(0, slots, new)
        require_close("rotate_and_store", ours, expected)


def run_step(
    model: Blocks,
    buffers: Buffers,
    hidden: Tensor,
    slots: Tensor,
    lengths: Tensor,
    positions: Tensor | None = None,
    *,
    compare: bool = False,
) -> Tensor:
    """Do what `RunBlocks` describes for one token in each row, with no host sync.

    The residual stays in fp32. The products' inputs, and the result, have the KV cache's dtype.
    """
    (tokens, width), kernels, last = hidden.shape, backend.select(hidden.device), lengths - 1
    new_slots = slots.gather(1, last[:, None])[:, 0]
    positions = last if positions is None else positions

    def normalize(
        norm: Norm | None, update: Tensor | None = None, after: Norm | None = None, scale: float = 1
    ) -> Tensor:
        """Add `scale` times the normalised update to the residual, and return that, normalised."""
        out = hidden.new_empty(hidden.shape, dtype=buffers.cache[0].dtype)
        inputs = hidden, update, out, width, float(scale), *_arguments(after), *_arguments(norm)
        before = hidden.clone() if compare else None
        _launch("add_and_normalize", tokens, *inputs, DIM=_power_of_2(width), num_warps=8)
        if before is not None:
            added = 0 if update is None else reference_blocks.normalize(update.float(), after)
            require_close("add_and_normalize", hidden, before + scale * added)
            require_close("add_and_normalize", out, reference_blocks.normalize(hidden, norm))
        return out

    norms = [*(block.attention.before for block in model.blocks), model.final_norm]
    x = normalize(norms[0])
    for index, (layer, mlp, parallel, scale) in enumerate(model.blocks):
        stored = [y.unflatten(1, (-1, layer.dim)) for y in buffers.cache[2 * index : 2 * index + 2]]
        rotations = buffers.rotations[layer.rotation] if layer.rotation >= 0 else None
        heads = _heads(_project(x, layer.qkv), layer)
        if compare:
            _compare_rotation(heads, layer, rotations, positions)
        queries = _rotate_and_store(heads, layer, stored, new_slots, rotations, positions)
        scoring = Scoring(layer.scale, layer.window, layer.softcap)
        mixed = kernels.attention(queries, stored[0], stored[1], slots, lengths, scoring)
        early = normalize(mlp.before) if parallel else None
        x = normalize(mlp.before, _project(mixed.flatten(1), layer.out)[0], layer.after, scale)
        update = _feed_forward(x if early is None else early, mlp, compare)
        x = normalize(norms[index + 1], update, mlp.after, scale)
        if buffers.kept is not None and index + 1 == buffers.kept_blocks:
            buffers.kept.index_copy_(0, new_slots, hidden.to(buffers.kept.dtype))
    return x


def _can_join(layers: Projections) -> bool:
    has_adapters, biases = any(x.adapters for x in layers), {x.bias is None for x in layers}
    return len(layers) > 1 and len(biases) == 1 and not has_adapters


def _joined(layers: Projections) -> Projections:
    if not _can_join(layers):
        return layers
    biases = [x.bias for x in layers if x.bias is not None]
    weight = torch.cat([_dense(x.weight) for x in layers])
    return [Projection(weight, torch.cat(biases) if biases else None)]


def join_weights(model: Blocks, most_bytes: int) -> Blocks:
    """Copy the weights that read one input into one matrix, unless the copies take too much."""
    groups = (layers for x in model.blocks for layers in (x.attention.qkv, x.mlp.up))
    if sum(_dense(x.weight).nbytes for xs in filter(_can_join, groups) for x in xs) > most_bytes:
        return model
    blocks = [
        block._replace(
            attention=block.attention._replace(qkv=_joined(block.attention.qkv)),
            mlp=block.mlp._replace(up=_joined(block.mlp.up)),
        )
        for block in model.blocks
    ]
    return model._replace(blocks=blocks)
