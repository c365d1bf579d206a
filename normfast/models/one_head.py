"""Which weights of a block belong to its first attention head."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_OUTPUTS = ("c_proj", "o_proj", "dense")


def _own_outputs(name: str, width: int, dim: int, heads: int) -> Tensor | None:
    """The head's among a projection's outputs, or None if it has none of its own there."""
    place = torch.arange(width)
    if name == "c_attn":  # every query, then every key, then every value
        return place % (width // 3) < dim
    if name == "query_key_value":  # all three for one head, then for the next
        return place < 3 * dim
    # Keys and values that a group of heads shares are no one head's.
    return place < dim if name in ("q_proj", "k_proj", "v_proj") and width == dim * heads else None


def head_masks(block: nn.Module, config: Any) -> dict[nn.Parameter, Tensor]:
    """For each parameter with a part in the head, that part as a mask that broadcasts to it."""
    heads = config.num_attention_heads
    dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    attention = [m for m in block.children() if type(m).__name__.endswith("Attention")]
    masks: dict[Any, Tensor] = {}
    for name, layer in attention[0].named_children() if attention else ():
        if type(layer) not in (nn.Linear, Conv1D):
            continue
        by_output = type(layer) is nn.Linear
        outputs, inputs = layer.weight.shape if by_output else layer.weight.T.shape  # type: ignore[misc]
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
