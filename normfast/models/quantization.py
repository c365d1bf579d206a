"""A model for inference on a CPU, with 8-bit or 4-bit weights in its linear layers."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any, TypeVar, cast

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from normfast.arguments import require_choice
from normfast.devices import Device, choose_device
from normfast.models import adapters
from normfast.models.modifications import is_unmodified, modification
from normfast.models.quantized_layers import (
    QuantizedEmbedding,
    QuantizedHead,
    QuantizedLinear,
    quantized_bits,
)
from normfast.models.quantized_methods import override_methods
from normfast.models.quantized_store import save_quantized
from normfast.models.wrappers import unwrap_copy
from normfast.ops.quantized import BITS, PANEL

Model = TypeVar("Model", bound=nn.Module)

_BITS = {f"int{bits}": bits for bits in BITS}
DTYPES = ("float32", "bfloat16", "float16", *_BITS)


def _is_worth_quantizing(layer: Any) -> bool:
    return is_unmodified(layer, nn.Linear, Conv1D) and min(layer.weight.shape) >= PANEL


def _tied_embeddings(model: nn.Module, head: nn.Module) -> Iterator[nn.Embedding]:
    for layer in model.modules():
        is_tied = isinstance(layer, nn.Embedding) and layer.weight is head.weight
        if is_tied and modification(layer) is None:
            yield cast(nn.Embedding, layer)


def quantize(model: Model, bits: int = 8) -> Model:
    """Return a copy of `model` whose linear layers have 8 or 4 bits, for inference on a CPU.

    The output layer always has 8 bits, and an embedding that is tied to it shares them. Other
    embeddings, norms, narrow layers and hooked ones stay as they are. A peft adapter is merged.

    Args:
        model: a model on the CPU, which is left as it is.
        bits: 8, with a scale for each output, or 4, with a scale for every 32 weights.

    Returns:
        The copy, which cannot be trained. Its `save_pretrained(folder)` writes what
        `load_quantized` reads.

    Raises:
        ValueError: the model is not on the CPU, or is already quantised to other bits.

    Example:
        ```python
        normfast.generate(normfast.quantize(model, bits=4), **inputs, max_new_tokens=20)
        ```
    """
    if type(bits) is not int or bits not in BITS:
        raise ValueError(f"bits must be 8 or 4, got {bits!r}")
    if devices := {x.device for x in model.parameters() if not x.is_cpu}:
        raise ValueError(f"int{bits} runs only on the CPU, and the model is on {devices.pop()}")
    if (present := quantized_bits(model)) not in (None, bits):
        raise ValueError(f"the model is in int{present} already: quantise the one it was made from")
    source: Any = adapters.merged(model) if adapters.has_adapter(model) else model
    head = source.get_output_embeddings() if isinstance(source, PreTrainedModel) else None
    copies: dict[int, Any] = {}
    for layer in filter(_is_worth_quantizing, source.modules()):
        weight = layer.weight.T if type(layer) is Conv1D else layer.weight
        kind, own_bits = (QuantizedHead, 8) if layer is head else (QuantizedLinear, bits)
        copies[id(layer)] = kind.of(weight, layer.bias, own_bits)
    for layer in _tied_embeddings(source, head) if head and id(head) in copies else ():
        if (tied := QuantizedEmbedding.of(layer, copies[id(head)])) is not None:
            copies[id(layer)] = tied
    copy: Model = deepcopy(source, copies)
    unwrap_copy(copy, source)
    override_methods(copy, save_quantized)
    return copy.eval().requires_grad_(False)


def placement(dtype: str, device: Device) -> tuple[torch.dtype | str, torch.device]:
    """Return the dtype in which to load a model that is to run in one of `DTYPES`, and its device.

    A model for int4 stays in its stored dtype, since its fp32 form may not fit in memory.
    So does one for "auto".
    """
    if dtype == "auto":
        return dtype, choose_device(device)
    require_choice("dtype", dtype, DTYPES)
    if dtype not in _BITS:
        return getattr(torch, dtype), choose_device(device)
    if (chosen := choose_device(device or "cpu")).type != "cpu":
        raise ValueError(f"{dtype} runs only on the CPU, and the device is {chosen}")
    return "auto" if dtype == "int4" else torch.float32, chosen


def placed(model: Model, dtype: str, device: torch.device) -> Model:
    """Quantise or move a model that was loaded for `dtype`. One that was saved quantised stays."""
    if dtype in _BITS:
        return model if quantized_bits(model) == _BITS[dtype] else quantize(model, _BITS[dtype])
    return model if quantized_bits(model) else model.to(device)
