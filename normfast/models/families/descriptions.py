"""GPT-2's weights, as its native block reads them."""

from typing import Any

import torch
from torch import Tensor, nn

from normfast.models.quantization import Int8Linear
from normfast.ops.gpt2_block import BlockWeights, Norm, Projection

_PROJECTIONS = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
_CLASSES = {  # of the block that the kernel computes
    "": {"GPT2Block"},
    "attn": {"GPT2Attention"},
    "mlp": {"GPT2MLP"},
    "mlp.act": {"NewGELUActivation"},
    **{name: {"LayerNorm"} for name in ("ln_1", "ln_2")},
    **{name: {"Dropout"} for name in ("attn.attn_dropout", "attn.resid_dropout", "mlp.dropout")},
    **{name: {"Conv1D", "Int8Linear"} for name in _PROJECTIONS},
}


def _is_dense(tensor: Any, *shape: int) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and (tensor.is_cpu, tensor.dtype, tensor.shape) == (True, torch.float32, shape)
        and tensor.is_contiguous()
    )


def _fits(layer: Any, inputs: int, outputs: int) -> bool:
    if isinstance(layer, Int8Linear):
        weight_fits = (layer.in_features, layer.out_features) == (inputs, outputs)
    else:
        weight_fits = _is_dense(layer.weight, inputs, outputs)
    return weight_fits and _is_dense(layer.bias, outputs)


def _block_weights(block: Any) -> BlockWeights | None:
    parts = dict(block.named_modules())
    if parts.keys() != _CLASSES.keys() or any(
        type(part).__name__ not in _CLASSES[name] for name, part in parts.items()
    ):
        return None
    width, inner = block.attn.embed_dim, block.mlp.c_fc.bias.numel()
    shapes = [(width, 3 * width), (width, width), (width, inner), (inner, width)]
    layers, norms = [parts[name] for name in _PROJECTIONS], [block.ln_1, block.ln_2]
    if not all(_fits(layer, *shape) for layer, shape in zip(layers, shapes, strict=True)):
        return None
    if not all(_is_dense(x, width) for norm in norms for x in (norm.weight, norm.bias)):
        return None
    # Detached tensors keep their memory alive even if a parameter's data is replaced.
    return BlockWeights(
        [Norm(norm.weight.detach(), norm.bias.detach(), norm.eps) for norm in norms],
        [
            Projection(
                x.weight if isinstance(x, Int8Linear) else x.weight.detach(), x.bias.detach()
            )
            for x in layers
        ],
        block.attn.scaling,
    )


def native_weights(model: Any) -> list[BlockWeights] | None:
    """Return each block's weights, if all are plain blocks in dense fp32 or int8 on the CPU."""
    blocks = [_block_weights(block) for block in model.transformer.h]
    fitting = [block for block in blocks if block is not None]
    return fitting if len(fitting) == len(blocks) else None
