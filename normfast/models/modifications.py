"""Whether a model still computes what its library's source code says."""

import functools
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from normfast.models import internals
from normfast.models.families import family_of
from normfast.models.wrappers import known_forward

_LIBRARIES = ("transformers.", "peft.", "bitsandbytes.", "torchao.", "normfast.")
# A family that is not packed may mix its tokens in any of torch's layers, such as a convolution.
_TORCH_LAYERS = ("torch.nn.modules.",)
_TOKEN_WISE_LAYERS = tuple(
    f"torch.nn.modules.{name}"
    for name in ("activation", "container", "dropout", "linear", "normalization", "sparse")
)
# The first two mix tokens. The last changes the class of its base layer during each call.
_EXCEPTIONS = ("MultiheadAttention", "AdaptedAttention", "ParamWrapper")
_HOOKED = "has a hook"


def _origin(function: object) -> str:
    return getattr(function, "__module__", None) or ""


@functools.lru_cache(maxsize=1024)
def _is_library_code(kind: type, forward: object, torch_layers: tuple[str, ...]) -> bool:
    origins = [_origin(kind)] if forward is nn.Module.forward else [_origin(kind), _origin(forward)]
    known = all(origin.startswith((*_LIBRARIES, *torch_layers)) for origin in origins)
    return known and not kind.__name__.startswith(_EXCEPTIONS)


def modification(module: nn.Module, torch_layers: tuple[str, ...] = _TORCH_LAYERS) -> str | None:
    """Say how `module` itself differs from its library's, or return None if it is unmodified."""
    kind: Any = type(module)
    if not _is_library_code(kind, kind.forward, torch_layers):
        return f"is a {kind.__name__}, whose code normfast does not know"
    if known_forward(module) is None:
        return "has had its forward replaced"
    # transformers' own hooks only record outputs, and only when a call asks for them.
    if any(not _origin(hook).startswith("transformers.") for hook in internals.hooks(module)):
        return _HOOKED
    return None


def is_unmodified(module: nn.Module, *kinds: type) -> bool:
    """Whether `module` is of exactly one of `kinds`, with no hook and its own forward."""
    return type(module) in kinds and modification(module) is None


def modifications(model: Any) -> Iterator[str]:
    """Yield each way in which someone's own code takes part in running `model`."""
    if internals.has_global_hooks():
        yield f"every module {_HOOKED}"
    torch_layers = _TOKEN_WISE_LAYERS if family_of(model).packed else _TORCH_LAYERS
    for path, module in model.named_modules():
        if found := modification(module, torch_layers):
            yield f"{path or 'the model'} {found}"
    if getattr(model.prepare_inputs_for_generation, "__self__", None) is not model:
        yield "prepare_inputs_for_generation has been replaced, as it is by prompt tuning"
    name = internals.attention_implementation(model.config)
    if (function := ALL_ATTENTION_FUNCTIONS.get(name)) is not None and not (
        _origin(function).startswith("transformers.") and name in ALL_MASK_ATTENTION_FUNCTIONS
    ):
        yield f"the model uses the registered attention function {name!r}"


def keeps_its_architecture(model: Any) -> bool:
    """Whether what is known of the model's family still holds: it has at most some hooks."""
    return all(found.endswith(_HOOKED) for found in modifications(model))


def has_active_dropout(model: nn.Module) -> bool:
    """Whether a module is in train mode and has a rate of dropout, or of router noise, above 0."""
    return any(
        isinstance(value, float | int) and value > 0
        for module in model.modules()
        if module.training
        for name, value in vars(module).items()
        if name == "p" or "drop" in name or "jitter" in name
    )
