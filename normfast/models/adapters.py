"""What normfast knows of peft: which weights an adapter trains, and how to merge it.

An adapter is either inside peft's wrapper or, after transformers' `load_adapter`, in the model
itself. Both kinds put the same layers in the model, so everything here works on those layers.
"""

import copy
import re
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from normfast.models import internals
from normfast.models.wrappers import unwrap_copy
from normfast.out_of_memory import require_memory

WEIGHTS, PREFIX = "adapter_model.safetensors", "base_model.model."  # a file, and its keys' start

# These do part of their work in peft's wrapper, and have no merged form.
_NEED_THE_WRAPPER = ("ADAPTION_PROMPT", "POLY", "XLORA")
_REWRITING_STARTS = ("pissa", "olora", "corda", "loftq", "lora_ga")  # of `init_lora_weights`
_DROPOUTS = (nn.Dropout, nn.Identity)


def unwrapped(model: Any) -> Any:
    """Return the transformers model inside the wrappers of peft and `torch.compile`, if any."""
    model = internals.uncompiled(model)
    return (
        internals.uncompiled(model.get_base_model()) if hasattr(model, "get_base_model") else model
    )


def has_adapter(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))


def _is_adapter_layer(module: nn.Module) -> bool:
    """Whether `module` is one of peft's tuner layers, or its wrapper of a module to save."""
    return hasattr(type(module), "adapter_layer_names")


def _layers(model: nn.Module) -> list[Any]:
    return list(filter(_is_adapter_layer, model.modules()))


def require_mergeable(model: Any) -> None:
    """Refuse an adapter that does not act through the model's own layers alone."""
    for config in getattr(model, "peft_config", {}).values():
        kind = getattr(config.peft_type, "value", config.peft_type)
        if getattr(config, "alora_invocation_tokens", None):
            kind = "activated LoRA"
        elif not config.is_prompt_learning and kind not in _NEED_THE_WRAPPER:
            continue
        raise ValueError(
            f"the model's {kind} adapter cannot be merged into its weights, so normfast can only "
            "generate with it. Use LoRA, or pass the base model"
        )


@torch.no_grad()
def _cannot_take_lora(name: str, layer: nn.Module, parent: nn.Module) -> bool:
    """Whether peft would take `layer` for a plain linear one, which it is not."""
    if not isinstance(layer, nn.Linear):
        return False
    if name == "out_proj" and type(parent).__name__.endswith("Mixer"):
        return True  # Mamba's kernels read its weight, and never call it
    if type(layer).forward is nn.Linear.forward:
        return False
    try:  # a router returns its choice too, and a grouped layer takes another shape
        out = type(layer).forward(layer, layer.weight.new_zeros(3, layer.in_features))
    except RuntimeError:
        return True
    return not isinstance(out, torch.Tensor) or out.shape != (3, layer.out_features)


def add_lora(model: Any, rank: int, seed: int) -> Any:
    """Give every linear layer but the head a new adapter, and return peft's wrapper."""
    from peft import LoraConfig, get_peft_model

    excluded = [
        f"{path}.{name}"
        for path, parent in model.named_modules()
        for name, layer in parent.named_children()
        if _cannot_take_lora(name, layer, parent)
    ]
    widths = [sum(x.weight.shape) for x in model.modules() if isinstance(x, nn.Linear | Conv1D)]
    adapted = sum(widths) - max(widths, default=0)  # all but the head, at the least
    require_memory({"lora_rank": rank}, 4 * rank * adapted)
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=2 * rank,
        target_modules="all-linear",
        exclude_modules=excluded or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    with torch.random.fork_rng(devices=[]):  # the same start in every process, and on resuming
        torch.default_generator.manual_seed(seed % 2**63)
        return get_peft_model(model, config).eval()


def trained_names(model: Any) -> list[str]:
    """Return the names of the parameters that the active adapters train, as peft would."""
    trained: set[nn.Parameter] = set()
    for layer in _layers(model):
        for adapter in layer.active_adapters:
            for holder in map(layer.get_submodule, layer.adapter_layer_names):
                own = holder[adapter] if adapter in holder else ()  # noqa: SIM401
                parameters = own.parameters() if isinstance(own, nn.Module) else [own]
                trained.update(p for p in parameters if isinstance(p, nn.Parameter))
            config = model.peft_config.get(adapter)
            if getattr(config, "bias", "none") == "all":
                trained.update(p for n, p in model.named_parameters() if n.endswith(".bias"))
            elif getattr(config, "bias", "none") != "none" and hasattr(layer, "base_layer"):
                trained.update(p for n, p in layer.base_layer.named_parameters() if n == "bias")
    return [name for name, p in model.named_parameters() if p in trained]


def transposed_names(model: Any) -> dict[str, str]:
    """Return the names of the head's LoRA weights that are tied, each with that of its transpose.

    `ensure_weight_tying` makes them views of the embeddings' LoRA weights, but parameters of their
    own. So they get their own gradients, and any copy or move unties them.
    """
    configs = getattr(model, "peft_config", {}).items()
    tied = [name for name, config in configs if getattr(config, "target_modules_to_tie", None)]
    if not tied:
        return {}
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    pairs = [
        pair
        for name in tied
        if name in getattr(head, "lora_A", ())
        for pair in (
            (head.lora_A[name].weight, embeddings.lora_embedding_B[name]),
            (head.lora_B[name].weight, embeddings.lora_embedding_A[name]),
        )
    ]
    names = {p: name for name, p in model.named_parameters()}
    return {names[x]: names[y] for x, y in pairs if torch.equal(x, y.T)}


def plain_name(name: str) -> str:
    """Return the name that a base model's parameter has without an adapter."""
    return re.sub(r"\.(base_layer|original_module|token_adapter)(?=\.)", "", name)


def rewrites_base(model: Any) -> bool:
    """Whether an adapter has itself changed the base model's blocks, as PiSSA's start does."""
    return any(getattr(x, "merged", False) for x in _layers(model)) or any(
        getattr(config, "layer_replication", None)
        or str(getattr(config, "init_lora_weights", "")).lower().startswith(_REWRITING_STARTS)
        for config in model.peft_config.values()
    )


def deep_copy(module: nn.Module, known: dict[int, Any] | None = None) -> Any:
    """Call `copy.deepcopy`, which fails on the views that a tied LoRA layer keeps in `kwargs`."""
    options = (vars(layer).get("kwargs") for layer in _layers(module))
    return copy.deepcopy(module, {id(x): x for x in options} | (known or {}))


def scalings(model: Any) -> list[float]:
    """Return the factor on each active adapter's output in each layer, which no weight holds."""
    return [
        0.0 if layer.disable_adapters else float(layer.scaling[name])
        for layer in _layers(model)
        if isinstance(vars(layer).get("scaling"), dict)
        for name in layer.active_adapters
        if name in layer.scaling
    ]


def state(model: Any) -> Hashable:
    """Return which adapters are active, merged or disabled in each layer, and their scalings."""
    if not has_adapter(model):
        return None
    layers = (
        (tuple(x.active_adapters), tuple(getattr(x, "merged_adapters", ())), x.disable_adapters)
        for x in _layers(model)
    )
    return tuple(layers), tuple(scalings(model))


def plain_loras(layer: Any) -> list[tuple[Tensor, Tensor, float]] | None:
    """Return the A, B and scaling that a LoRA layer now adds to its `base_layer`'s output.

    It is None for any other layer, and for a variant such as DoRA.
    """
    kind = type(layer)
    if (kind.__module__, kind.__name__) != ("peft.tuners.lora.layer", "Linear"):
        return None
    if layer.disable_adapters or layer.merged:
        return None if layer.disable_adapters and layer.merged else []  # its forward would unmerge
    loras = []
    for name in (name for name in layer.active_adapters if name in layer.lora_A):
        down, up, dropout = layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
        is_plain = all(type(x) is nn.Linear and x.bias is None for x in (down, up))
        if name in layer.lora_variant or not is_plain or type(dropout) not in _DROPOUTS:
            return None
        loras.append((down.weight, up.weight, float(layer.scaling[name])))
    return loras


def _merge(layer: Any) -> nn.Module:
    """Return the plain module that computes what an adapter layer does. `layer` is used up."""
    base = layer.get_base_layer() if hasattr(type(layer), "get_base_layer") else None
    active = not layer.disable_adapters
    if base is not None and layer.merged and not active:
        layer.unmerge()
    if hasattr(type(layer), "unload_and_optionally_merge_module"):
        merged: nn.Module = layer.unload_and_optionally_merge_module(active, False, None)
        return merged
    if pending := [x for x in layer.active_adapters if active and x not in layer.merged_adapters]:
        layer.merge(adapter_names=pending)
    return base  # type: ignore[return-value]


def _merged_module(module: nn.Module, to_cpu: bool) -> nn.Module:
    if _is_adapter_layer(module):
        # Its own copy of its weights, since a tied head shares them with the embeddings.
        own = deep_copy(module)
        plain = _merge(own).requires_grad_(False)
        return plain.cpu() if to_cpu else plain
    clone: nn.Module = internals.copy_module(module, lambda child: _merged_module(child, to_cpu))
    vars(clone).pop("generate", None)  # what `patch` put there belongs to the original
    unwrap_copy(clone, module)
    return clone


@torch.no_grad()
def merged(model: Any, *, to_cpu: bool = False) -> Any:
    """Return a plain transformers model that gives the logits of `model`, which is left as it is.

    The result has its own modules and config, and shares every tensor that no adapter changes.
    With `to_cpu`, each merged layer moves to the CPU at once, so a GPU never holds the model twice.
    """
    require_mergeable(model)
    plain: Any = _merged_module(unwrapped(model), to_cpu)
    internals.forget_adapter(plain)
    if not hasattr(plain, "config"):
        return plain
    plain.config = copy.deepcopy(plain.config)
    head, text = plain.get_output_embeddings(), plain.config.get_text_config(decoder=True)
    if head is not None and getattr(plain.config, "tie_word_embeddings", False):
        embeddings = plain.get_input_embeddings().weight
        if head.weight is embeddings or torch.equal(head.weight.cpu(), embeddings.cpu()):
            internals.replace_parameter(head, "weight", embeddings)
        else:
            plain.config.tie_word_embeddings = text.tie_word_embeddings = False
    return plain


def replaced_names(model: Any) -> set[str]:
    """Return the base model's names for the parameters that an adapter stores whole."""
    return {
        f"{path}.{name}"
        for path, module in unwrapped(model).named_modules()
        if _is_adapter_layer(module) and "modules_to_save" in module.adapter_layer_names
        for name, _ in module.original_module.named_parameters()
    }
