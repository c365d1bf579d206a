"""A shallow copy of a model: its own weights under faster layers, with the model left untouched."""

import copy
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from normfast.models import adapters, internals, rotary
from normfast.models.modifications import is_unmodified, modification
from normfast.models.wrappers import unwrap_copy
from normfast.ops.linear import linear, lora_linear


def _linear(module: nn.Linear, x: Tensor) -> Tensor:
    return linear(x, module.weight, module.bias)


def _conv1d(module: Any, x: Tensor) -> Tensor:
    return linear(x, module.weight.T, module.bias)


def _lora(module: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Run one of peft's LoRA layers as one op, if it has one plain adapter and no dropout."""
    base, loras = module.base_layer, adapters.plain_loras(module)
    if loras and len(loras) == 1 and not (module.training or args or kwargs):
        weight = base.weight.T if type(base) is Conv1D else base.weight
        if (out := lora_linear(x, weight, base.bias, *loras[0])) is not None:
            return out
    return type(module).forward(module, x, *args, **kwargs)  # type: ignore[no-any-return]


def _is_plain_lora(module: Any) -> bool:
    if adapters.plain_loras(module) is None or not is_unmodified(
        module.base_layer, nn.Linear, Conv1D
    ):
        return False
    return all(modification(part) is None for part in module.modules())


def _gelu(module: nn.Module, x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")  # one pass, where transformers makes eight


def _near_positions(
    module: Any, query: Tensor, key: Tensor, distances: Tensor, table: Tensor, scale: int
) -> Tensor:
    """Compute DeBERTa's position scores from only the rows of its table that the text reaches.

    transformers projects all 512 in every layer, which costs more than a batch of sentences does.
    """
    near, span, length = copy.copy(module), module.pos_ebd_size, key.shape[-2]
    if length <= span // 2:  # up to there, a distance is its own bucket
        near.pos_ebd_size, table = length, table[span - length : span + length]
    bias: Tensor = type(module).disentangled_attention_bias(
        near, query, key, distances, table, scale
    )
    return bias


def _weakly(
    method: Callable[..., Tensor], module: Callable[[], Any], /, *args: Any, **kwargs: Any
) -> Tensor:
    """Call a method that is stored on its own module, with no cycle to keep the weights alive."""
    return method(module(), *args, **kwargs)


@torch.inference_mode(False)  # a later call may run outside that mode
def _own_buffers(module: nn.Module) -> None:
    for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
        setattr(module, name, buffer.clone())


_DEBERTA = "transformers.models.deberta_v2.modeling_deberta_v2.DisentangledSelfAttention"
_FASTER: dict[type, Callable[..., Tensor]] = {
    nn.Linear: _linear,
    Conv1D: _conv1d,
    NewGELUActivation: _gelu,
}


def shallow_copy(model: nn.Module, attention: str | None = None) -> Any:
    """Return new modules over the model's own tensors, so that no weight can go stale.

    The copy can be changed while other threads use the model. Subclasses of the known layers, and
    layers with a hook or a replaced forward, keep their forward. `attention` names the copy's
    attention implementation.
    """
    configs: dict[int, PreTrainedConfig] = {}
    copies: dict[nn.Module, nn.Module] = {}  # a module that is used in two places is copied once

    def reconfigure(config: PreTrainedConfig, attention: str) -> PreTrainedConfig:
        if id(config) not in configs:
            configs[id(config)] = copy.deepcopy(config)
            internals.set_attention_implementation(configs[id(config)], attention)
        return configs[id(config)]

    def clone(module: nn.Module) -> nn.Module:
        if module in copies:
            return copies[module]
        copies[module] = double = internals.copy_module(module, clone)
        unwrap_copy(double, module)
        state, kind = vars(double), type(module)
        if attention and isinstance(state.get("config"), PreTrainedConfig):
            state["config"] = reconfigure(state["config"], attention)
        if is_unmodified(module, *_FASTER):
            state["forward"] = partial(_FASTER[kind], module)
        elif _is_plain_lora(module):
            state["forward"] = partial(_weakly, _lora, weakref.ref(double))
        elif f"{kind.__module__}.{kind.__name__}" == _DEBERTA and modification(module) is None:
            bias = partial(_weakly, _near_positions, weakref.ref(double))
            state["disentangled_attention_bias"] = bias
        elif rotary.length_limit(module) < math.inf:
            _own_buffers(double)
        return copies[module]

    try:
        return clone(model)
    finally:  # `clone` refers to itself, so it lives until the garbage collector runs
        copies.clear()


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
