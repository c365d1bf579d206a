"""Choosing the way in which a model runs: the fastest one that is exact for it.

The choice follows from the model's structure, and never from comparing numbers. A tolerance that
is wide enough for bf16 would also pass a model that had lost its convolutions.
"""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

import torch
from transformers import AttentionInterface

from normfast.models import structure
from normfast.models.attention_layers import reasons_for_a_mask
from normfast.models.families import family_of
from normfast.models.modifications import has_active_dropout, modifications
from normfast.models.native import NativeModel, NotNative
from normfast.models.shallow_copy import shallow_copy
from normfast.models.wrappers import known_forward
from normfast.ops.library import FLOATS

# normfast's attention applies the first four. The others have no effect on a packed model.
_KNOWN_ARGUMENTS = {"scaling", "sliding_window", "softcap", "position_bias"} | {
    *("dropout", "position_ids", "use_cache", "output_attentions", "output_hidden_states"),
    *("output_router_logits", "return_dict", "cache_position", "attention_mask", "is_causal"),
}
_LANGUAGE_MODELS = ("CausalLM", "LMHeadModel", "ConditionalGeneration", "MTModel")


class Way(NamedTuple):
    """How a model runs.

    Attributes:
        name: "native" runs whole blocks in native code. "packed" runs the model's own modules on
            normfast's attention and KV cache, with no padding. "general" runs its own forward
            pass and cache, on padded batches.
        reasons: why the next faster way is not exact for it.
        modified: it has hooks or other code of someone's own, which must see the model itself
            and not a shallow copy.
        may_pad: prompts of unequal length get their own logits in a left-padded batch.
    """

    name: Literal["native", "packed", "general"]
    reasons: tuple[str, ...] = ()
    modified: bool = False
    may_pad: bool = True


class _AttentionCalled(Exception):
    """Ends a forward pass at its first attention, and carries that call's keywords."""


def _report_keywords(*_: Any, **keywords: Any) -> None:
    raise _AttentionCalled(*keywords)


AttentionInterface.register("normfast-probe", _report_keywords)
_unknown_arguments: dict[type, list[str]] = {}


@torch.no_grad()
def _unknown_attention_arguments(model: Any) -> list[str]:
    """Return the keywords that this class gives its attention and that normfast does not know."""
    if type(model) not in _unknown_arguments:
        ids = torch.zeros(1, 1, dtype=torch.int64, device=model.device)
        inputs = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
        try:
            shallow_copy(model, attention="normfast-probe")(ids, use_cache=False, **inputs)
            unknown = ["(it does not call the attention interface)"]
        except _AttentionCalled as called:
            unknown = sorted(set(called.args) - _KNOWN_ARGUMENTS)
        _unknown_arguments[type(model)] = unknown
    return _unknown_arguments[type(model)]


def _reasons_against_packing(model: Any, longest: int) -> Iterator[str]:
    config, name = model.config, type(model).__name__
    if not (family_of(model).packed and name.endswith(_LANGUAGE_MODELS)):
        yield f"normfast's attention does not serve {name}, of the type {config.model_type}"
    else:
        yield from reasons_for_a_mask(model)
    if model.dtype not in FLOATS:
        yield f"normfast has no kernels for {model.dtype}"
    if has_active_dropout(model):
        yield "the model is in train mode, with dropout: call model.eval()"
    if longest > (limit := structure.fixed_rotation_length(model)):
        yield f"its rotary embedding changes once a row of the batch passes {limit} tokens"


def _follows_autocast(model: Any) -> bool:
    """On a CPU, the autocast of a wrapper around `forward` is ignored."""
    device = model.device.type
    wrapper = None if device == "cpu" else known_forward(model)
    return torch.is_autocast_enabled(device) or bool(wrapper and wrapper.autocast)


def choose_way(model: Any, longest: int = 0, input_reasons: Iterable[str] = ()) -> Way:
    """Choose how to run a transformers model, from which any wrapper has been taken.

    Args:
        model: the model, as it is now. A later hook or change of mode needs a new choice.
        longest: the most tokens that a row may reach, with its prompt.
        input_reasons: the caller's own reasons why its inputs cannot be packed.
    """
    modified = list(modifications(model))
    reasons = [*modified, *_reasons_against_packing(model, longest), *input_reasons]
    if not reasons and (unknown := _unknown_attention_arguments(model)):
        reasons.append(f"its attention takes {', '.join(unknown)}, which normfast's does not")
    if reasons:
        has_fixed_rotation = longest <= structure.fixed_rotation_length(model)
        may_pad = has_fixed_rotation and structure.takes_left_padding(model)
        return Way("general", tuple(reasons), bool(modified), may_pad)
    if _follows_autocast(model):
        return Way("packed", ("the native block does not follow autocast",))
    try:
        NativeModel(model)
    except NotNative as reason:
        return Way("packed", (str(reason),))
    return Way("native")
