"""A model's twin: the same weights under faster layers, with the model itself left untouched."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from normfast.ops.linear import linear


def _linear(module: nn.Linear, x: Tensor) -> Tensor:
    return linear(x, module.weight, module.bias)


def _conv1d(module: Any, x: Tensor) -> Tensor:
    return linear(x, module.weight.T, module.bias)


def _gelu(module: nn.Module, x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")  # one pass, where transformers makes eight


def _near_positions(
    module: Any, query: Tensor, key: Tensor, distances: Tensor, table: Tensor, scale: int
) -> Tensor:
    """DeBERTa's position scores, from only the rows of its table that so short a text can reach.

    transformers projects all 512 in every layer, which costs more than a batch of sentences does.
    """
    near, span, length = copy.copy(module), module.pos_ebd_size, key.shape[-2]
    if length <= span // 2:  # up to there, a distance is its own bucket
        near.pos_ebd_size, table = length, table[span - length : span + length]
    bias: Tensor = type(module).disentangled_attention_bias(
        near, query, key, distances, table, scale
    )
    return bias


_DEBERTA = "transformers.models.deberta_v2.modeling_deberta_v2.DisentangledSelfAttention"
_FASTER: dict[type, Callable[..., Tensor]] = {
    nn.Linear: _linear,
    Conv1D: _conv1d,
    NewGELUActivation: _gelu,
}


def shallow_copy(model: nn.Module, attention: str | None = None) -> Any:
    """New modules over `model`'s own tensors, so nothing goes stale or is seen by another thread.

    Subclasses of the known layers, and layers whose forward is someone else's, keep their forward.
    `attention` names the twin's attention implementation.
    """
    configs: dict[int, PreTrainedConfig] = {}

    def reconfigure(config: PreTrainedConfig) -> PreTrainedConfig:
        if id(config) not in configs:
            configs[id(config)] = copy.deepcopy(config)
            configs[id(config)]._attn_implementation = attention
        return configs[id(config)]

    def clone(module: nn.Module) -> nn.Module:
        state = vars(module).copy()
        state["_modules"] = {
            name: None if child is None else clone(child) for name, child in module._modules.items()
        }
        state["_buffers"] = module._buffers.copy()  # a rotary embedding may replace its own
        state["_forward_hooks"] = module._forward_hooks.copy()
        state.pop("_compiled_call_impl", None)  # bound to the original
        if attention and isinstance(state.get("config"), PreTrainedConfig):
            state["config"] = reconfigure(state["config"])
        # A pre-hook may set the weight, as pruning's does, and would set it on the twin.
        if type(module) in _FASTER and not module._forward_pre_hooks:
            state.setdefault("forward", partial(_FASTER[type(module)], module))
        double = object.__new__(type(module))
        vars(double).update(state)
        if f"{type(module).__module__}.{type(module).__name__}" == _DEBERTA:
            vars(double)["disentangled_attention_bias"] = partial(_near_positions, double)
        return double

    return clone(model)


def is_hooked(model: nn.Module) -> bool:
    """Whether anyone but transformers watches or changes a layer's tensors."""
    everywhere = (
        nn.modules.module._global_forward_hooks,
        nn.modules.module._global_forward_pre_hooks,
    )
    return any(everywhere) or any(
        not getattr(hook, "__module__", "").startswith("transformers.")
        for module in model.modules()
        for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    )


@contextmanager
def replaced(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Run each function in place of its module's own forward."""
    before = {module: vars(module).get("forward") for module in forwards}
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, own in before.items():
            vars(module).pop("forward", None)
            if own is not None:
                vars(module)["forward"] = own
