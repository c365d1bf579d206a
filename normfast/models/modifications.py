"""Whether a model still computes what its library's source code says."""

import functools
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from normfast.models import internals
from normfast.models.families import family_of
from normfast.models.library_code import LIBRARIES, home, is_from_a_library, reached_code
from normfast.models.wrappers import known_forward

# A family that is not packed may mix its tokens in any of torch's layers, such as a convolution.
_TORCH_LAYERS = ("torch.nn.modules.",)
_TOKEN_WISE_LAYERS = tuple(
    f"torch.nn.modules.{name}"
    for name in ("activation", "container", "dropout", "linear", "normalization", "sparse")
)
# The first mixes tokens. The second changes the class of its base layer during each call.
_EXCEPTIONS = ("MultiheadAttention", "ParamWrapper")
# peft's methods, and its variants of LoRA, in which a token's output depends on that token alone.
# Not all are such: Lily averages its router over the batch, and activated LoRA counts positions.
TOKEN_WISE_ADAPTERS = {
    *("adalora", "c3a", "fourierft", "hra", "ia3", "ln_tuning", "loha", "lokr", "lora", "miss"),
    *("oft", "randlora", "road", "shira", "trainable_tokens", "vblora", "vera"),
}
_TOKEN_WISE_VARIANTS = ("Dora", "MiCA")
_HOOKED = "has a hook"


def _is_known(module: str, torch_layers: tuple[str, ...]) -> bool:
    if module.startswith("peft.tuners."):
        return module.split(".")[2] in TOKEN_WISE_ADAPTERS
    return module.startswith((*LIBRARIES, *torch_layers))


@functools.lru_cache(maxsize=1024)
def _is_known_class(kind: Any, torch_layers: tuple[str, ...]) -> bool:
    writer = next(x for x in kind.__mro__ if "forward" in vars(x))
    if writer is nn.Module:  # it only holds tensors or other modules
        return str(kind.__module__).startswith((*LIBRARIES, *torch_layers))
    known = all(_is_known(x.__module__, torch_layers) for x in (kind, writer))
    return known and not kind.__name__.startswith(_EXCEPTIONS)


def _replaced_code(module: nn.Module, *methods: str) -> str | None:
    """Name a function that these methods reach and that is not a library's, if there is one."""
    code, own = reached_code(type(module), *methods), vars(module)
    for name in code.names.intersection(own):
        value = own[name]
        if name != "forward" and callable(value):
            is_partial = isinstance(value, functools.partial)
            if not is_from_a_library(value.func if is_partial else value):
                return f"its {name}"
    return code.replaced


def modification(module: nn.Module, torch_layers: tuple[str, ...] = _TORCH_LAYERS) -> str | None:
    """Say how `module` itself differs from its library's, or return None if it is unmodified."""
    kind: Any = type(module)
    if not _is_known_class(kind, torch_layers):
        return f"is a {kind.__name__} from {kind.__module__}, whose code normfast does not know"
    for variant in vars(module).get("lora_variant", {}).values():
        if not (name := type(variant).__name__).startswith(_TOKEN_WISE_VARIANTS):
            return f"has a {name}, whose code normfast does not know"
    if known_forward(module) is None:
        return "has had its forward replaced"
    if replaced := _replaced_code(module, "forward", "__call__"):
        return f"calls {replaced}, which has been replaced"
    # transformers' own hooks only record outputs, and only when a call asks for them.
    for hook in internals.hooks(module):
        if not home(hook).startswith("transformers."):
            return _HOOKED
    return None


def is_unmodified(module: nn.Module, *kinds: type) -> bool:
    """Whether `module` is of exactly one of `kinds`, with no hook and its own forward."""
    return type(module) in kinds and modification(module) is None


def _replaced_around_the_modules(model: Any) -> Iterator[str | None]:
    """Check the code that a step of `generate` reaches other than by a module's forward."""
    kind: Any = type(model)
    if _is_known_class(kind, _TORCH_LAYERS):
        yield _replaced_code(model, *internals.STEP_METHODS)
    for kind in (DynamicCache, DynamicLayer, DynamicSlidingWindowLayer):
        yield reached_code(kind, "update").replaced
    name = internals.attention_implementation(model.config)
    for table in (ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS):
        if (function := table.get(name)) is not None:
            yield reached_code(function).replaced


def modifications(model: Any) -> Iterator[str]:
    """Yield each way in which someone's own code takes part in running `model`."""
    if internals.has_global_hooks():
        yield f"every module {_HOOKED}"
    torch_layers = _TOKEN_WISE_LAYERS if family_of(model).packed else _TORCH_LAYERS
    found = {id(x): how for x in internals.modules(model) if (how := modification(x, torch_layers))}
    for path, module in model.named_modules() if found else ():  # naming them all is slow
        if id(module) in found:
            yield f"{path or 'the model'} {found[id(module)]}"
    if getattr(model.prepare_inputs_for_generation, "__self__", None) is not model:
        yield "prepare_inputs_for_generation has been replaced, as it is by prompt tuning"
    name = internals.attention_implementation(model.config)
    if (function := ALL_ATTENTION_FUNCTIONS.get(name)) is not None and not (
        home(function).startswith("transformers.") and name in ALL_MASK_ATTENTION_FUNCTIONS
    ):
        yield f"the model uses the registered attention function {name!r}"
    elif replaced := next(filter(None, _replaced_around_the_modules(model)), None):
        yield f"the model calls {replaced}, which has been replaced"


def keeps_its_architecture(model: Any) -> bool:
    """Whether what is known of the model's family still holds: it has at most some hooks."""
    return all(found.endswith(_HOOKED) for found in modifications(model))


def has_active_dropout(model: nn.Module) -> bool:
    """Whether a module is in train mode and has a rate of dropout, or of router noise, above 0."""
    return any(
        isinstance(value, float | int) and value > 0
        for module in internals.modules(model)
        if module.training
        for name, value in vars(module).items()
        if name == "p" or "drop" in name or "jitter" in name
    )
