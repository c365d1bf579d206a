"""On a CPU, a decoding step of a plain GPT-2 block is one native call."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from normfast.decoding.attention import Step, current_layout
from normfast.decoding.cache import Cache
from normfast.models.quantization import Int8Linear
from normfast.ops import backend
from normfast.ops.native import address

_PROJECTIONS = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
_CLASSES = {  # the block that the kernel computes; any other runs its own forward
    "": {"GPT2Block"},
    "attn": {"GPT2Attention"},
    "mlp": {"GPT2MLP"},
    "mlp.act": {"NewGELUActivation"},
    **{name: {"LayerNorm"} for name in ("ln_1", "ln_2")},
    **{name: {"Dropout"} for name in ("attn.attn_dropout", "attn.resid_dropout", "mlp.dropout")},
    **{name: {"Conv1D", "Int8Linear"} for name in _PROJECTIONS},
}
_LIBRARIES = ("torch.nn.modules.", "transformers.", "normfast.")


def is_plain(block: nn.Module) -> bool:
    parts = dict(block.named_modules())
    return parts.keys() == _CLASSES.keys() and all(
        type(part).__name__ in _CLASSES[name]
        and type(part).__module__.startswith(_LIBRARIES)
        and "forward" not in vars(part)
        for name, part in parts.items()
    )


def has_plain_frame(model: Any) -> bool:
    """Whether all that surrounds the blocks is what `step_logits` does."""
    return all(
        type(part).__name__ == name
        and type(part).__module__.startswith("transformers.")
        and "forward" not in vars(part)
        for part, name in ((model, "GPT2LMHeadModel"), (model.base_model, "GPT2Model"))
    )


def step_logits(model: Any, tokens: Tensor, positions: Tensor) -> Tensor:
    """[R, 1] tokens to [R, V]. For one row, transformers' masks and wrappers would add 3%."""
    body = model.transformer
    hidden = body.drop(body.wte(tokens) + body.wpe(positions))
    for block in body.h:
        hidden = block(hidden)
    logits: Tensor = model.lm_head(body.ln_f(hidden[:, 0]))
    return logits


class _Weights(NamedTuple):
    arguments: tuple[Any, ...]  # as csrc's BlockArgs has them
    tensors: list[Tensor | None]  # which those addresses need alive


def _bind(block: Any) -> _Weights | None:
    """None unless every tensor is dense fp32, in the shape that the kernel will read."""
    width, inner = block.attn.embed_dim, block.mlp.c_fc.bias.numel()
    sizes = [(width, 3 * width), (width, width), (width, inner), (inner, width)]
    tensors: list[Tensor | None] = []
    floats = []
    for norm in (block.ln_1, block.ln_2):
        tensors += [norm.weight, norm.bias]
        floats += [(norm.weight, (width,)), (norm.bias, (width,))]
    for layer, size in zip(map(block.get_submodule, _PROJECTIONS), sizes, strict=True):
        if isinstance(layer, Int8Linear) and (layer.in_features, layer.out_features) == size:
            tensors += [layer.weight.packed, layer.weight.scales, layer.bias]
        else:
            tensors += [layer.weight, None, layer.bias]
            floats.append((layer.weight, size))  # type: ignore[arg-type]
        floats.append((layer.bias, size[1:]))
    if block.training or not all(
        type(x) in (Tensor, nn.Parameter)
        and (x.device.type, x.dtype, x.shape, x.is_contiguous())
        == ("cpu", torch.float32, size, True)
        for x, size in floats
    ):
        return None
    scalars = block.ln_1.eps, block.ln_2.eps, block.attn.scaling, inner
    held = [None if x is None else x.detach() for x in tensors]
    return _Weights((list(map(address, held)), *scalars), held)


class FusedForward:
    """For a twin's block. The weights are looked up once for each cache, and so for each call."""

    def __init__(self, block: Any) -> None:
        self._block = block
        self._bound: WeakKeyDictionary[Cache, _Weights | None] = WeakKeyDictionary()

    def __call__(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        block, step = self._block, current_layout.get()
        if isinstance(step, Step) and not torch.is_grad_enabled() and hidden.is_cpu:
            if step.cache not in self._bound:
                self._bound[step.cache] = _bind(block)
            weights, (keys, values) = self._bound[step.cache], step.cache.layers[block.attn]
            kernels: Any = backend.select(hidden.device)
            if weights and kernels.name == "cpu" and hidden.dtype == keys.dtype == torch.float32:
                history = keys, values, step.table, step.lengths
                return kernels.gpt2_block(hidden, weights.arguments, *history)
        return type(block).forward(block, hidden, *args, **kwargs)
