"""Which weights of a block belong to its first attention head."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_OUTPUTS = ("c_proj", "o_proj", "out_proj", "dense")
_FUSED = ("c_attn", "qkv_proj", "query_key_value")


def _own_outputs(name: str, width: int, dim: int, heads: int) -> Tensor | None:
    """Return a mask of the head's outputs of a projection, or None if it has none of its own."""
    place = torch.arange(width)
    if name in _FUSED and width != 3 * dim * heads:  # the keys and values are a group's
        return place < dim
    if name in ("c_attn", "qkv_proj"):  # every query, then every key, then every value
        return place % (width // 3) < dim
    if name == "query_key_value":  # all three for one head, then for the next
        return place < 3 * dim
    # Keys and values that a group of heads shares are no one head's.
    return place < dim if name in ("q_proj", "k_proj", "v_proj") and width == dim * heads else None


def head_masks(block: nn.Module, config: Any) -> dict[nn.Parameter, Tensor]:
    """Return, for each parameter with a part in the head, a mask of it that broadcasts."""
    attention = [m for m in block.children() if type(m).__name__.endswith("Attention")]
    heads = getattr(config, "num_attention_heads", 1)
    # The layer's own size comes first, since it may differ between layers.
    dim = getattr(attention[0], "head_dim", None) if attention else None
    dim = dim or getattr(config, "head_dim", None) or config.hidden_size // heads
    masks: dict[Any, Tensor] = {}
    for name, layer in attention[0].named_children() if attention else ():
        if not isinstance(layer, nn.Linear | Conv1D):
            continue
        by_output = isinstance(layer, nn.Linear)
        outputs, inputs = layer.weight.shape if by_output else layer.weight.T.shape
        if name in _OUTPUTS:  # its bias is added once for all the heads
            mask = (torch.arange(inputs) < dim)[None]
        elif (own := _own_outputs(name, outputs, dim, heads)) is not None:
            mask = own[:, None]
            masks |= {} if layer.bias is None else {layer.bias: own}
        else:
            continue
        masks[layer.weight] = mask if by_output else mask.T
    if sum(parameter.dim() == 2 for parameter in masks) < 2:
        raise ValueError(
            f"trainable='one-head' does not know the attention layers of {type(block).__name__}: "
            "use 'last-block'"
        )
    return {parameter: mask.to(parameter.device) for parameter, mask in masks.items()}
