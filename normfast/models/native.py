"""A model's live weights as the native blocks take them, found through its family's description.

The kernel reads raw memory and trusts the description. So every module's class and every tensor's
shape is checked here, and anything unexpected leaves the model to the packed way.
"""

import functools
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from normfast.models import adapters, internals
from normfast.models.families import family_of
from normfast.models.quantized_layers import QuantizedLinear
from normfast.ops import backend, fused_step
from normfast.ops.blocks import Activation, Attention, Block, Blocks, Lora, Mlp, Norm, Projection
from normfast.ops.library import FLOATS

PLAIN_TENSORS: set[type] = {Tensor, nn.Parameter}
_ACTIVATIONS = {
    **dict.fromkeys(["SiLU", "SiLUActivation"], Activation.SILU),
    "GELUActivation": Activation.GELU,
    **dict.fromkeys(["NewGELUActivation", "FastGELUActivation", "GELUTanh"], Activation.GELU_TANH),
}


_getter = functools.cache(attrgetter)


class NotNative(Exception):
    """The native blocks would not compute what this model does. The message says why."""


def _get(owner: Any, path: str | None, default: Any = None) -> Any:
    return default if path is None else _getter(path)(owner)


def _unexpected(module: Any) -> NotNative:
    return NotNative(f"the native block does not compute its {type(module).__name__}")


def _tensor(tensor: Any, *shape: int) -> Tensor:
    """Return an alias, which keeps the memory alive even if a parameter's data is replaced."""
    if type(tensor) not in PLAIN_TENSORS or tensor.dtype not in FLOATS:
        raise NotNative("the native block reads plain tensors in fp32, fp16 or bf16")
    if tensor.shape != shape or 1 not in tensor.stride():
        raise NotNative(f"the native block needs a dense {list(shape)} weight, and one is not")
    alias: Tensor = tensor.detach()
    return alias


def _projection(layer: Any, inputs: int) -> Projection:
    if (loras := adapters.plain_loras(layer)) is not None:
        base, updates = _projection(layer.base_layer, inputs), []
        for down, up, scale in loras:
            rank, outputs = down.shape[0], base.weight.shape[0]
            updates.append(Lora(_tensor(down, rank, inputs), _tensor(up, outputs, rank), scale))
        return base._replace(adapters=[*base.adapters, *updates])
    if type(layer) is QuantizedLinear and layer.in_features == inputs:
        return Projection(layer.weight, layer.bias)
    if type(layer) is nn.Linear:
        weight = _tensor(layer.weight, layer.out_features, inputs)
    elif type(layer) is Conv1D:
        weight = _tensor(layer.weight, inputs, layer.nf).T
    else:
        raise _unexpected(layer)
    return Projection(weight, None if layer.bias is None else _tensor(layer.bias, len(weight)))


def _outputs(layers: Sequence[Projection]) -> int:
    return sum(layer.weight.shape[0] for layer in layers)


def _require_kernels(model: Any) -> None:
    device, modules = model.device, internals.modules(model)
    if any(x.device != device for x in internals.own_parameters(*modules)):
        raise NotNative("the native block needs all the weights on one device")
    if device.type == "cpu":
        return
    if any(type(x) is QuantizedLinear for x in modules):
        raise NotNative("the native block reads quantised weights only on a CPU")
    if reason := fused_step.unavailable(device):
        raise NotNative(f"on {device.type} the native block needs Triton: {reason}")


class NativeModel:
    """A model whose blocks run in native code. Its embeddings and head are its own modules.

    It sees later changes to the weights' values, but not a tensor or a module that is replaced.

    Raises:
        NotNative: the family has no description, or the model does not fit it.
    """

    def __init__(self, model: Any) -> None:
        if (description := family_of(model).description) is None:
            raise NotNative(f"the architecture {model.config.model_type} has no native block")
        _require_kernels(model)
        self._model, self._description = model, description
        self.width: int = model.config.hidden_size
        self._source = type(model).__module__  # transformers' file for the family
        self.attention_layers: list[nn.Module] = []
        self._seen: set[nn.Module] = set()
        self._layer_types: list[str | None] = []  # each has its own rotation
        body = self._own(_get(model, description.body), "Model")
        self._embeddings = self._part(model, description.embeddings)
        self._positions = self._part(model, description.positions)
        self._rotary = self._part(model, description.rotary)
        self._head = head = model.get_output_embeddings()
        self._plain_head = _projection(head, self.width) if type(head) is nn.Linear else None
        self._linear = backend.select(model.device).linear
        blocks = list(self._part(model, description.blocks))
        if not blocks or len(blocks) != model.config.num_hidden_layers:
            raise NotNative("its config and its list of blocks disagree on their number")
        self.blocks = Blocks(
            [self._block(block, index) for index, block in enumerate(blocks)],
            self._norm(model, description.final_norm, self.width),
        )
        self._require_no_other_parts(body)

    def _require_no_other_parts(self, *owners: nn.Module) -> None:
        """Only dropout may be left over, since `choose_way` has checked that it cannot fire."""
        for child in (child for owner in owners for child in owner.children()):
            if child not in self._seen and type(child) is not nn.Dropout:
                raise _unexpected(child)

    def _part(self, owner: Any, path: str | None) -> Any:
        self._seen.add(part := _get(owner, path))
        return part

    def _own(self, module: Any, *suffixes: str) -> Any:
        """Return `module`, if its class is the family's own for that role."""
        kind = type(module)
        if kind.__module__ != self._source or not kind.__name__.endswith(suffixes):
            raise _unexpected(module)
        return module

    def _norm(self, owner: Any, path: str | None, *widths: int) -> Norm | None:
        if path is None:
            return None
        norm = self._part(owner, path)
        if type(norm) is not nn.LayerNorm:
            self._own(norm, "RMSNorm")
        size = next((x for x in widths if getattr(norm.weight, "shape", 0) == (x,)), widths[0])
        weight = _tensor(norm.weight, size)
        if type(norm) is nn.LayerNorm:
            bias = None if norm.bias is None else _tensor(norm.bias, size)
            return Norm(weight, bias, norm.eps, subtracts_mean=True)
        epsilon = norm.eps if "eps" in vars(norm) else norm.variance_epsilon
        return Norm(weight, None, epsilon, self._description.norm_offset)

    def _projections(
        self, owner: Any, paths: Sequence[str], inputs: int, outputs: int | None = None
    ) -> list[Projection]:
        layers = [_projection(self._part(owner, path), inputs) for path in paths]
        if outputs not in (None, _outputs(layers)):
            raise NotNative(f"its {paths[0]} has {_outputs(layers)} outputs, and not {outputs}")
        return layers

    def _rotation(self, attention: Any, index: int) -> int:
        found = self._description
        if found.rotary is None or not _get(attention, found.rotates, True):
            return -1
        layer_type = attention.config.layer_types[index] if found.rotation_by_layer_type else None
        if layer_type not in self._layer_types:
            self._layer_types.append(layer_type)
        return self._layer_types.index(layer_type)

    def _attention(self, block: Any, index: int) -> Attention:
        found, width = self._description, self.width
        layer = self._own(self._part(block, found.attention), "Attention")
        if layer in self.attention_layers:
            raise NotNative("two of its blocks share an attention layer, and so its KV cache")
        self.attention_layers.append(layer)
        dim, group = _get(layer, found.head_dim), getattr(layer, "num_key_value_groups", 1)
        qkv = self._projections(layer, found.qkv, width)
        kv_heads, spare = divmod(_outputs(qkv), (group + 2) * dim)
        if spare or (len(qkv) > 1 and _outputs(qkv[:1]) != kv_heads * group * dim):
            raise NotNative("its queries, keys and values are not whole groups of heads")
        heads = kv_heads * group
        return Attention(
            before=self._norm(block, found.before_attention, width),
            after=self._norm(block, found.after_attention, width),
            query_norm=self._norm(layer, found.query_norm, dim, heads * dim),
            key_norm=self._norm(layer, found.key_norm, dim, kv_heads * dim),
            qkv=qkv,
            out=self._projections(layer, [found.out], heads * dim, width),
            heads=heads,
            kv_heads=kv_heads,
            dim=dim,
            qkv_by_head=found.qkv_by_head,
            rotation=self._rotation(layer, index),
            window=_get(layer, found.window) or 0,
            scale=layer.scaling,
            softcap=_get(layer, found.softcap) or 0.0,
        )

    def _mlp(self, block: Any) -> Mlp:
        found, width = self._description, self.width
        mlp = self._own(self._part(block, "mlp"), "MLP")
        activation, up = self._part(mlp, found.activation), self._projections(mlp, found.up, width)
        if type(activation).__name__ not in _ACTIVATIONS:
            raise _unexpected(activation)
        return Mlp(
            before=self._norm(block, found.before_mlp, width),
            after=self._norm(block, found.after_mlp, width),
            up=up,
            down=self._projections(mlp, [found.down], _outputs(up) // (1 + found.gated), width),
            activation=_ACTIVATIONS[type(activation).__name__],
            gated=found.gated,
        )

    def _block(self, block: Any, index: int) -> Block:
        found = self._description
        self._own(block, "Layer", "Block")
        parts = self._attention(block, index), self._mlp(block)
        self._require_no_other_parts(block, _get(block, found.attention), block.mlp)
        return Block(
            *parts, _get(block, found.parallel, False), _get(block, found.residual_scale, 1.0)
        )

    def rotations(self, length: int) -> list[Tensor]:
        """Return the model's own cosines and sines for that many positions, in fp32."""
        positions, tables = torch.arange(length, device=self._model.device)[None], []
        like = positions.new_empty(0, dtype=torch.float32)
        for index, layer_type in enumerate(self._layer_types):
            # Dynamic scaling keeps state, which only a short row is sure to reset.
            rotary = internals.copy_module(self._rotary, lambda x: x)
            extra = [] if layer_type is None else [layer_type]
            rotary(like, positions[:, :1], *extra)
            cos, sin = (x[0].chunk(2, -1)[0] for x in rotary(like, positions, *extra))
            tables.append(torch.cat([cos, sin], 1))
            dims = (x.attention.dim for x in self.blocks.blocks if x.attention.rotation == index)
            if tables[-1].shape[1] > min(dims):
                raise ValueError("the model's rotary embedding is wider than its heads")
        return tables

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Return the fp32 [N, width] inputs of the first block, from ids or from embeddings."""
        model, found = self._model, self._description
        hidden: Tensor = (tokens if tokens.dim() == 2 else self._embeddings(tokens)).float()
        if hidden.shape[1] != self.width:
            raise ValueError(f"the model's embeddings are not {self.width} wide, as its blocks are")
        if found.embedding_scale:
            hidden = hidden * _get(model, found.embedding_scale)
        return hidden if self._positions is None else hidden + self._positions(positions)

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the [R, V] logits of the states after the final norm, in their dtype."""
        model, found, head = self._model, self._description, self._head
        if self._plain_head is not None:
            logits = self._linear(hidden, self._plain_head.weight, self._plain_head.bias)
        elif isinstance(head, QuantizedLinear) and head.in_features == self.width:
            logits = head.product(hidden)
        else:
            dtype = next((p.dtype for p in head.parameters()), hidden.dtype)
            logits = head(hidden.to(dtype)).to(hidden.dtype)
        if found.logit_divisor:
            logits.div_(_get(model, found.logit_divisor))
        if cap := _get(model, found.logit_softcap):
            logits.div_(cap).tanh_().mul_(cap)
        return logits
