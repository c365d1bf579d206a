"""Linear layers with weights in 8 or 4 bits, and the embedding that is tied to one."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from normfast.ops import backend
from normfast.ops.quantized import QuantizedWeight


def _require_cpu(x: Tensor) -> None:
    if not x.is_cpu:
        raise ValueError(f"a quantised model runs only on the CPU, and its input is on {x.device}")


class _Quantized(nn.Module):
    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("weight", "bias") and isinstance(value, nn.Parameter):
            raise ValueError(f"a quantised layer's {name} cannot be replaced by a parameter")
        super().__setattr__(name, value)

    def state_dict(self, *_: Any, **__: Any) -> Any:
        raise ValueError("a quantised model has no state dict: save it with its save_pretrained")


class QuantizedLinear(_Quantized):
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
        _require_cpu(x)
        if x.shape[-1] != self.in_features:
            raise ValueError(f"the layer takes {self.in_features} inputs, got {x.shape[-1]}")
        product = self.product
        if torch.compiler.is_compiling():  # the kernel takes addresses, which cannot be traced
            product = torch.compiler.disable(product)
        out = product(x.detach().reshape(-1, self.in_features))
        return out.view(*x.shape[:-1], self.out_features).to(x.dtype)

    def product(self, rows: Tensor) -> Tensor:
        return backend.select(rows.device).linear(rows, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bits={self.weight.bits}"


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


class QuantizedEmbedding(_Quantized):
    """An embedding that is tied to the output layer, and reads that layer's 8-bit rows.

    Attributes:
        scale: multiplies the rows, as in Gemma. It is a parameter, so that it follows the model's
            dtype and gives that to the rows.
    """

    def __init__(self, head: QuantizedHead, scale: Tensor, padding_idx: int | None) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = head.weight.shape
        self.padding_idx = padding_idx
        self.scale = nn.Parameter(scale, requires_grad=False)
        self.table, self.mean, self.spread = head.weight, head.mean, head.spread
        self._floats: Tensor | None = None

    @classmethod
    def of(cls, embedding: nn.Embedding, head: QuantizedHead) -> Self | None:
        """Return None unless `embedding` does nothing but look up its rows and scale them."""
        weight = embedding.weight.detach()
        scale = torch.as_tensor(getattr(embedding, "embed_scale", 1.0)).to(weight.dtype, copy=True)
        ids = torch.linspace(0, len(weight) - 1, 8).long()[None]
        is_known = type(embedding) is nn.Embedding or hasattr(embedding, "embed_scale")
        if not is_known or embedding.max_norm is not None:
            return None
        is_lookup = torch.allclose(embedding(ids), weight[ids] * scale, rtol=1e-2, atol=1e-6)
        return cls(head, scale, embedding.padding_idx) if is_lookup else None

    def _rows(self, ids: Tensor) -> Tensor:
        return torch.addcmul(self.mean, self.table.rows(ids), self.spread).to(self.scale.dtype)

    def forward(self, ids: Tensor) -> Tensor:
        _require_cpu(ids)
        return self._rows(ids) * self.scale

    @property
    def weight(self) -> Tensor:
        """The whole table in floats, which a few models read. It is made once, and is read-only."""
        if self._floats is None or self._floats.dtype != self.scale.dtype:
            with torch.inference_mode():
                self._floats = self._rows(torch.arange(self.num_embeddings))
        return self._floats

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, bits={self.table.bits}"


def quantized_bits(model: nn.Module) -> int | None:
    """Return the fewest bits that a layer's weights have, or None if no layer is quantised."""
    layers = (x for x in model.modules() if isinstance(x, QuantizedLinear))
    return min((layer.weight.bits for layer in layers), default=None)
