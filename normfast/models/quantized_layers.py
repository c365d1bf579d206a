"""Linear layers with weights in 8 or 4 bits."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from normfast.ops import backend
from normfast.ops.quantized import QuantizedWeight


class QuantizedLinear(nn.Module):
    """Its tensors are not buffers, so that `half()` and `to()` leave them as the kernel needs."""

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None = None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        if bias is not None and bias.shape != (self.out_features,):
            raise ValueError(f"its bias has the shape {list(bias.shape)}")
        self.weight = weight
        self.bias = None if bias is None else bias.detach().to(torch.float32, copy=True)

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor | None, bits: int) -> Self:
        return cls(QuantizedWeight.of(weight, bits), bias)

    def tensors(self) -> dict[str, Tensor]:
        """Return what there is to store of it."""
        own = {name: x for name, x in vars(self).items() if isinstance(x, Tensor)}
        return {"packed": self.weight.packed, "scales": self.weight.scales, **own}

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu:
            raise ValueError(
                f"a quantised model runs only on the CPU, and its input is on {x.device}"
            )
        if x.shape[-1] != self.in_features:
            raise ValueError(f"the layer takes {self.in_features} inputs, got {x.shape[-1]}")
        out = self.product(x.detach().reshape(-1, self.in_features))
        return out.view(*x.shape[:-1], self.out_features).to(x.dtype)

    def product(self, rows: Tensor) -> Tensor:
        return backend.select(rows.device).linear(rows, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bits={self.weight.bits}"

    def state_dict(self, *_: Any, **__: Any) -> Any:
        raise ValueError("a quantised model has no state dict: save it with its save_pretrained")


class QuantizedHead(QuantizedLinear):
    """An output layer, whose rows have much in common and whose inputs differ greatly in size.

    The rows' mean stays in fp32, and each input takes on the scale of its column. A few of GPT-2's
    are hundreds of times the rest, and would otherwise magnify their weights' rounding error.
    """

    def __init__(
        self, weight: QuantizedWeight, bias: Tensor | None = None, *, mean: Tensor, spread: Tensor
    ) -> None:
        super().__init__(weight, bias)
        self.mean, self.spread = mean, spread

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor | None, bits: int) -> Self:
        weight = weight.detach().float()
        mean = weight.mean(0)
        centred = weight - mean
        spread = centred.abs().amax(0).clamp_(min=1e-30)
        return cls(QuantizedWeight.of(centred.div_(spread), bits), bias, mean=mean, spread=spread)

    def product(self, rows: Tensor) -> Tensor:
        linear, rows = backend.select(rows.device).linear, rows.float()
        shared = linear(rows, self.mean[None], None)
        bias = shared.expand(-1, self.out_features) if self.bias is None else shared + self.bias
        return linear(rows * self.spread, self.weight, bias)


def quantized_bits(model: nn.Module) -> int | None:
    """Return the fewest bits that a layer's weights have, or None if no layer is quantised."""
    layers = (x for x in model.modules() if isinstance(x, QuantizedLinear))
    return min((layer.weight.bits for layer in layers), default=None)
