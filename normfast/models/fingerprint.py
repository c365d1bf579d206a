"""A quick check of whether a model has changed, which reads only a sample of its weights.

torch's version counters miss a write through `.data`, as peft's `hotswap_adapter` makes, and the
step of a fused optimiser. So each tensor's values are sampled too, and optimisers' steps are noted.
"""

import functools
import itertools
import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import PreTrainedConfig

from normfast.models import adapters, internals, rotary
from normfast.models.native import PLAIN_TENSORS
from normfast.models.weight_samples import sample_weights
from normfast.ops.quantized import QuantizedWeight

_SCALARS = {bool, int, float, str, type(None)}
_COMMON = len(vars(nn.Module()))  # the attributes that every module starts with: hooks and the like

_last_step: dict[int, int] = {}  # by the id of a parameter
_steps = itertools.count()


def _note_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    stepped = (id(x) for group in optimizer.param_groups for x in group["params"])
    _last_step.update(dict.fromkeys(stepped, next(_steps)))


@functools.cache
def _watch_optimizers() -> None:
    """A small step in half precision, or one on a few tokens' rows, may change no sampled value."""
    register_optimizer_step_post_hook(_note_step)


def _plain(tensor: Any) -> list[Tensor]:
    """Return the tensors that hold the data of a subclass, such as one of torchao's."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    return [x for name in tensor.__tensor_flatten__()[0] for x in _plain(getattr(tensor, name))]


def _contents(modules: list[Any]) -> tuple[list[Tensor], list[Hashable]]:
    """Return the modules' tensors, and their settings: numbers, flags and configs."""
    tensors: list[Tensor] = []
    settings: list[Hashable] = []
    configs, owners = {}, []
    for module in modules:
        if type(module) is nn.Linear:  # half of all the modules, and it has no setting
            owners.append(module)
            continue
        state = vars(module)
        if "rope_type" in state and rotary.length_limit(module) < math.inf:
            # Each forward pass rewrites the rest of its state from these.
            buffers = module.named_buffers(remove_duplicate=False)
            tensors += [x for name, x in buffers if "original" in name]
            settings.append(repr((module.rope_type, module.attention_scaling)))
            continue
        owners.append(module)
        for value in itertools.islice(reversed(state.values()), max(0, len(state) - _COMMON)):
            if (kind := type(value)) in _SCALARS:
                settings.append(value)
            elif kind is Tensor:
                tensors.append(value)
            elif kind is QuantizedWeight:
                tensors += [value.packed, value.scales]
            elif isinstance(value, PreTrainedConfig):
                configs[id(value)] = value
    tensors += internals.own_tensors(*owners)
    if not PLAIN_TENSORS.issuperset(map(type, tensors)):
        tensors = [x for tensor in tensors for x in _plain(tensor)]
    return tensors, settings + [repr(vars(config)) for config in configs.values()]


def fingerprint(model: Any) -> Hashable:
    """Return a value that changes with the model's weights, modules, settings, config or adapters.

    It misses only a write that torch does not count, that no optimiser makes, and that changes a
    small part of a matrix. On a GPU it makes one host sync.
    """
    _watch_optimizers()
    device, modules = model.device.type, internals.modules(model)
    tensors, settings = _contents(modules)
    return (
        sample_weights(tensors),
        tuple(map(id, modules)),
        internals.versions(tensors),
        tuple(map(_last_step.get, map(id, tensors))),
        tuple(settings),
        adapters.state(model),
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
    )
