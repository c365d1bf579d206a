"""A quick check of whether a model has changed, which reads only a sample of its weights.

torch's version counters miss a write through `.data`, as peft's `hotswap_adapter` makes, and the
step of a fused optimiser. So each tensor's values are sampled too, and optimisers' steps are noted.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import PreTrainedConfig

from normfast.models import adapters, internals, rotary
from normfast.models.native import PLAIN_TENSORS
from normfast.ops.quantized import QuantizedWeight

_SAMPLES = 32  # of a matrix. A vector is read whole.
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


@functools.lru_cache(maxsize=1024)
def _sample_layout(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[list[int], list[int]]:
    """Return the size and the stride of a sample that is spread over the rows and the columns."""
    if len(shape) < 2 or not math.prod(shape):
        return [math.prod(shape)], [strides[0] if strides else 1]
    span = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    row = max(1, *strides)
    step = span // _SAMPLES
    if step >= row:  # some whole rows and a part of one, so that the sample runs down the diagonal
        step = step // row * row + max(1, row // _SAMPLES)
    step = max(1, step)
    return [span // step + 1], [step]


def _sampled_bytes(samples: Iterable[Tensor]) -> bytes:
    """Return the values of these vectors, with one copy to the host."""
    by_kind = defaultdict(list)
    for sample in samples:
        by_kind[sample.dtype, sample.device].append(sample)
    parts = [torch.cat(same).view(torch.uint8) for same in by_kind.values()]
    return torch.cat([x.to(parts[0].device) for x in parts]).cpu().numpy().tobytes()


def _plain(tensor: Any) -> list[Tensor]:
    """Return the tensors that hold the data of a subclass, such as one of torchao's."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    return [x for name in tensor.__tensor_flatten__()[0] for x in _plain(getattr(tensor, name))]


def _contents(modules: list[nn.Module]) -> tuple[list[Tensor], list[Hashable]]:
    """Return the modules' tensors, and their settings: numbers, flags and configs."""
    tensors: list[Tensor] = []
    settings: list[Hashable] = []
    configs = {}
    for module in modules:
        state = vars(module)
        if "rope_type" in state and rotary.length_limit(module) < math.inf:
            # Each forward pass rewrites the rest of its state from these.
            tensors += [x for name, x in module.named_buffers() if "original" in name]
            settings += [repr(state["rope_type"]), state.get("attention_scaling")]
            continue
        tensors += internals.own_tensors(module)
        for value in itertools.islice(state.values(), _COMMON, None):
            if (kind := type(value)) in _SCALARS:
                settings.append(value)
            elif kind is Tensor:
                tensors.append(value)
            elif kind is QuantizedWeight:
                tensors += [value.packed, value.scales]
            elif isinstance(value, PreTrainedConfig):
                configs[id(value)] = value
    if not PLAIN_TENSORS.issuperset(map(type, tensors)):
        tensors = [x for tensor in tensors for x in _plain(tensor)]
    return tensors, settings + [repr(vars(config)) for config in configs.values()]


@torch.no_grad()
def fingerprint(model: Any) -> Hashable:
    """Return a value that changes with the model's weights, modules, settings, config or adapters.

    It misses only a write that torch does not count, that no optimiser makes, and that changes a
    small part of a matrix other than whole rows of the embeddings. On a GPU it makes one host sync.
    """
    _watch_optimizers()
    device, modules = model.device.type, internals.modules(model)
    tensors, settings = _contents(modules)
    layouts = [(x.shape, x.stride()) for x in tensors]
    samples = [x.as_strided(*_sample_layout(*at)) for x, at in zip(tensors, layouts, strict=True)]
    # A token's embedding is often written alone, so every row gives a value.
    tables = (x.weight for x in modules if isinstance(x, nn.Embedding))
    samples += [x[:, 0] for x in tables if type(x) in PLAIN_TENSORS]
    return (
        _sampled_bytes(samples),
        tuple(map(id, modules)),
        tuple((x.data_ptr(), internals.version(x), _last_step.get(id(x))) for x in tensors),
        tuple(layouts),
        tuple(settings),
        adapters.state(model),
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
    )
