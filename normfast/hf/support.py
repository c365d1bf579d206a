"""Which calls go to transformers' own loop, and which inputs cannot be packed."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from transformers import GenerationMixin
from transformers.generation.utils import ALL_CACHE_NAMES

from normfast.hf.drafting import shares_tokenizer
from normfast.models.adapters import unwrapped
from normfast.models.internals import LOOP_METHODS, needs_synced_steps
from normfast.models.library_code import is_from_a_library
from normfast.ops import backend

_MODES = ("greedy_search", "sample", "beam_search", "beam_sample")
_SETTINGS = ("token_healing", "low_memory", "output_attentions", "output_hidden_states")
_OTHER_DRAFTS = ("speculation_type", "assistant_ensemble_weight")


class Unsupported(Exception):
    """Raised before anything is generated, to hand the call to transformers."""


def refuse(reasons: Iterator[str]) -> None:
    if reason := next(reasons, None):
        raise Unsupported(reason)


def unsupported_call_reasons(
    model: Any, arguments: Mapping[str, Any], setting: Callable[[str], Any]
) -> Iterator[str]:
    """Yield each reason why this call cannot use normfast's loop, from its arguments as given."""
    inner = unwrapped(model)
    if isinstance(inner, GenerationMixin) and type(inner).generate is not GenerationMixin.generate:
        yield f"{type(inner).__name__} has a generate function of its own"
    if not backend.candidates(model.device):
        yield f"normfast has no kernels for {model.device.type}"
    for name in LOOP_METHODS if isinstance(inner, GenerationMixin) else ():
        if not is_from_a_library(getattr(inner, name)):
            yield f"the model's {name} has been replaced"
    if arguments.get("custom_generate") is not None:
        yield "custom_generate was passed"
    if arguments.get("assistant_model") is not None:
        if not shares_tokenizer(inner, arguments):
            yield "the assistant_model has another vocabulary, or assistant_tokenizer was passed"
        yield from (f"{name} is set" for name in _OTHER_DRAFTS if setting(name))
    elif arguments.get("assistant_tokenizer") is not None:
        yield "assistant_tokenizer was passed"
    if needs_synced_steps(inner, arguments.get("synced_gpus")):
        yield "synced_gpus is set, or is implied by DeepSpeed ZeRO-3 or FSDP"
    for name in filter(setting, _SETTINGS):
        yield f"{name} is set"
    if setting("cache_implementation") not in (None, "dynamic", "hybrid", "static"):
        yield f"cache_implementation is {setting('cache_implementation')!r}"
    if arguments.get("streamer") is not None and (setting("num_beams") or 1) > 1:
        yield "a streamer was passed with num_beams"


def unsupported_mode_reasons(config: Any) -> Iterator[str]:
    """Yield the reason why normfast has no loop for this merged generation config, if so."""
    if (mode := config.get_generation_mode().value) not in _MODES:
        yield f"normfast has no loop for {mode.replace('_', ' ')}"


def unpackable_input_reasons(model: Any, config: Any, inputs: Mapping[str, Any]) -> Iterator[str]:
    """Yield each of the prepared call's settings and inputs that the packed way does not know."""
    if config.is_assistant:
        yield "the model is drafting for another, which will cut its cache back"
    known = {"attention_mask", "use_cache", "logits_to_keep", "inputs_embeds", *ALL_CACHE_NAMES}
    known |= {"encoder_outputs" if model.config.is_encoder_decoder else "position_ids"}
    for name, value in inputs.items():
        if name == "decoder_attention_mask" and value is not None and value.all():
            continue
        if value is not None and name not in known:
            yield f"{name} was passed"


def unpackable_source_reasons(
    config: Any, inputs: Mapping[str, Any], passes_cache: bool
) -> Iterator[str]:
    """Yield each further reason why an encoder-decoder's call needs the general way."""
    if passes_cache:
        yield "a cache was passed to an encoder-decoder"
    if config.cache_implementation == "static" and config.return_dict_in_generate:
        yield "an encoder-decoder's static cache is to be returned"
    mask, shape = inputs.get("attention_mask"), inputs["encoder_outputs"][0].shape[:2]
    if mask is not None and not (mask.shape == shape and mask.any(1).all()):
        yield "attention_mask does not fit the source, or hides all of one"
