"""A model for inference on a CPU, with 8-bit weights in its linear layers."""

from copy import deepcopy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from normfast.arguments import require_choice
from normfast.devices import Device, choose_device
from normfast.models import adapters
from normfast.models.modifications import is_unmodified
from normfast.ops import backend
from normfast.ops.int8 import PANEL, Int8Weight

Model = TypeVar("Model", bound=nn.Module)

DTYPES = ("float32", "bfloat16", "float16", "int8")


def _refuse_to_save(*_: Any, **__: Any) -> None:
    raise ValueError("an int8 model cannot be saved: save the one that it was made from")


class Int8Linear(nn.Module):
    """Its tensors are not buffers, so that `half()` and `to()` leave them as the kernel needs."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = Int8Weight.of(weight)
        self.bias = None if bias is None else bias.detach().to(torch.float32, copy=True)
        self.out_features, self.in_features = weight.shape

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu:
            raise ValueError(f"an int8 model runs only on the CPU, and its input is on {x.device}")
        if x.shape[-1] != self.in_features:
            raise ValueError(f"the layer takes {self.in_features} inputs, got {x.shape[-1]}")
        out = self.product(x.detach().reshape(-1, self.in_features).float())
        return out.view(*x.shape[:-1], self.out_features).to(x.dtype)

    def product(self, rows: Tensor) -> Tensor:
        return backend.select(rows.device).linear_int8(rows, self.weight, self.bias)

    def state_dict(self, *_: Any, **__: Any) -> Any:
        _refuse_to_save()


class Int8Head(Int8Linear):
    """An output layer, whose rows have much in common and whose inputs differ greatly in size.

    The rows' mean stays in fp32, and each input takes on the scale of its column. A few of GPT-2's
    are hundreds of times the rest, and would otherwise magnify their weights' rounding error.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        weight = weight.detach().float()
        mean = weight.mean(0)
        centred = weight - mean
        spread = centred.abs().amax(0).clamp_(min=1e-30)
        super().__init__(centred.div_(spread), bias)
        self.mean, self.spread = mean, spread

    def product(self, rows: Tensor) -> Tensor:
        return super().product(rows * self.spread).add_((rows * self.mean).sum(1, keepdim=True))


def is_quantized(model: nn.Module) -> bool:
    return any(isinstance(module, Int8Linear) for module in model.modules())


def _is_worth_quantizing(layer: Any) -> bool:
    return is_unmodified(layer, nn.Linear, Conv1D) and min(layer.weight.shape) >= PANEL


def quantize(model: Model) -> Model:
    """Return a copy of `model` whose linear layers multiply in 8 bits, for inference on a CPU.

    Embeddings, norms, narrow layers and hooked ones stay as they are. A peft adapter is merged.

    Args:
        model: a model on the CPU, which is left as it is.

    Returns:
        The copy. It cannot be trained or saved.

    Raises:
        ValueError: the model is not on the CPU.

    Example:
        ```python
        normfast.generate(normfast.quantize(model), **inputs, max_new_tokens=20)
        ```
    """
    if devices := {x.device for x in model.parameters() if not x.is_cpu}:
        raise ValueError(f"int8 runs only on the CPU, and the model is on {devices.pop()}")
    source: Any = adapters.merged(model) if adapters.has_adapter(model) else model
    head = source.get_output_embeddings() if isinstance(source, PreTrainedModel) else None
    copies = {}
    for layer in filter(_is_worth_quantizing, source.modules()):
        weight = layer.weight.T if type(layer) is Conv1D else layer.weight
        copies[id(layer)] = (Int8Head if layer is head else Int8Linear)(weight, layer.bias)
    copy: Model = deepcopy(source, copies)
    if copies and isinstance(copy, PreTrainedModel):  # it would write its configs, and then fail
        vars(copy)["save_pretrained"] = _refuse_to_save
    return copy.eval().requires_grad_(False)


def placement(dtype: str, device: Device) -> tuple[torch.dtype, torch.device]:
    """Return how to load a model that is to run in one of `DTYPES`.

    For int8, `quantize` comes next.
    """
    require_choice("dtype", dtype, DTYPES)
    if dtype != "int8":
        return getattr(torch, dtype), choose_device(device)
    if (chosen := choose_device(device or "cpu")).type != "cpu":
        raise ValueError(f"int8 runs only on the CPU, and the device is {chosen}")
    return torch.float32, chosen
