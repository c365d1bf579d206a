"""Every use of a private name of torch, transformers or peft.

Any release of theirs may drop one. tests/models/test_internals.py then names it, and it also
checks that no other module of normfast uses such a name.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import GenerationMixin

from normfast.models.binding import PATCH

__all__ = ["TorchDispatchMode", "tree_leaves"]

COPYING_OPS = ("to", "_to_copy", "copy_")  # the ATen ops that move data between devices
# The methods that make the inputs of a step of `generate`, and its two loops.
STEP_METHODS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_prefill")
LOOP_METHODS = ("_sample", "_beam_search")
_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
_OWN_HOOKS = [f"_{kind}" for kind in _HOOKS]


def hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Return the forward and backward hooks that are registered on `module` itself."""
    state = vars(module)
    return [hook for kind in _OWN_HOOKS if state[kind] for hook in state[kind].values()]


def has_global_hooks() -> bool:
    return any(getattr(nn.modules.module, f"_global_{kind}") for kind in _HOOKS)


def modules(model: nn.Module) -> list[Any]:
    """Return all the modules by their depth, with any repeats, faster than `model.modules` does."""
    found: list[Any] = [model]
    for module in found:
        if children := module._modules:
            found += [x for x in children.values() if x is not None]
    return found


def own_parameters(*modules: nn.Module) -> list[Tensor]:
    """Return the parameters of these modules themselves, faster than their public methods do."""
    return [x for module in modules for x in module._parameters.values() if x is not None]


def own_tensors(*modules: nn.Module) -> list[Tensor]:
    """Return the parameters and buffers of these modules themselves."""
    found: list[Tensor | None] = []
    for state in map(vars, modules):
        found += state["_parameters"].values()
        if buffers := state["_buffers"]:
            found += buffers.values()
    return [x for x in found if x is not None]


def versions(tensors: Sequence[Tensor]) -> tuple[int | None, ...]:
    """Return how often each tensor has been written in place, if torch counts that."""
    try:
        return tuple([x._version for x in tensors])
    except RuntimeError:  # asking each one first would take as long again
        return tuple(None if x.is_inference() else x._version for x in tensors)


def _storage_users(tensor: Tensor) -> int:
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def shares_storage(view: Tensor) -> bool:
    """Whether another tensor has the memory of `view`, apart from a base with fewer dimensions."""
    has_buffer = view._base is not None and view._base.dim() < view.dim()
    return _storage_users(view) - has_buffer > _storage_users(torch.empty(1, device="cpu"))


def copy_module(module: nn.Module, copy_child: Callable[[nn.Module], nn.Module]) -> Any:
    """Return a new module with the parameters of `module`, and `copy_child` of each child."""
    copy = object.__new__(type(module))
    state = vars(copy)
    state.update(vars(module))
    state["_modules"] = {
        name: None if child is None else copy_child(child)
        for name, child in module._modules.items()
    }
    state["_buffers"] = module._buffers.copy()  # a rotary embedding may replace its own
    state["_forward_hooks"] = module._forward_hooks.copy()  # transformers adds its own on demand
    state.pop("_compiled_call_impl", None)  # it is bound to the original
    state.pop(PATCH, None)  # what a frozen model keeps is its own
    return copy


def replace_parameter(copy: nn.Module, name: str, parameter: nn.Parameter) -> None:
    """Set a parameter on a result of `copy_module`, and not on its original."""
    copy._parameters = copy._parameters | {name: parameter}


def uncompiled(model: Any) -> Any:
    """Return the model inside the wrapper of `torch.compile`, or `model` if it has none."""
    return getattr(model, "_modules", {}).get("_orig_mod", model)


def forget_adapter(model: Any) -> None:
    """Remove what peft and `load_adapter` have noted on a model whose adapter is now merged."""
    vars(model).pop("peft_config", None)
    if vars(model).pop("_hf_peft_config_loaded", False):
        # `load_adapter` leaves its own renamings, which `save_pretrained` would then reverse.
        vars(model).pop("_weight_conversions", None)


def attention_implementation(config: Any) -> str | None:
    return config._attn_implementation  # type: ignore[no-any-return]


def set_attention_implementation(config: Any, name: str) -> None:
    config._attn_implementation = name


def needs_synced_steps(model: Any, synced_gpus: bool | None) -> bool:
    """Whether `generate` would make every process take the same number of steps."""
    options = GenerationMixin._extract_generation_mode_kwargs(
        model, None, {}, synced_gpus, None, None
    )
    return bool(options.get("synced_gpus"))


def dropped_mask_length(config: Any) -> int | None:
    """Return the length of the attention mask, if `generate` dropped it for being all ones."""
    return getattr(config, "_mask_length", None)


def prefill(model: Any, ids: Tensor, config: Any, inputs: dict[str, Any]) -> Any:
    """Run the first forward pass of `generate`, on the inputs that it has prepared."""
    return model._prefill(ids, config, inputs, is_first_iteration=not config.is_assistant)


def next_inputs(model: Any, outputs: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the inputs of `generate`'s next step: the new cache, a longer mask, and so on."""
    return model._update_model_kwargs_for_generation(  # type: ignore[no-any-return]
        outputs, inputs, is_encoder_decoder=model.config.is_encoder_decoder
    )


def reorder_cache(model: Any, cache: Any, parents: Tensor) -> Any:
    """Return the model's own cache, with row r holding what row `parents[r]` held."""
    if hasattr(model, "_reorder_cache"):
        return model._reorder_cache(cache, parents)
    if not hasattr(cache, "reorder_cache"):
        raise ValueError(
            f"{type(model).__name__} cannot use beam search, since its cache cannot be reordered"
        )
    cache.reorder_cache(parents)
    return cache
