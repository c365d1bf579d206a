"""What the fast loops cannot do, each with the words that tell the user why."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from normfast.decoding.seq2seq import cache_argument
from normfast.ops import backend
from normfast.ops.library import FLOATS

# A model type is listed only if the tests hold it to transformers' answers.
ROTARY = {
    *("llama", "mistral", "qwen2", "qwen3", "gpt_neox", "gemma", "gemma2", "gemma3_text"),
    *("cohere", "granite", "olmo2", "phi", "smollm3", "stablelm", "starcoder2"),
}
POSITION_TABLE = {"gpt2", "bart", "mbart", "marian", "pegasus"}
ARCHITECTURES = ROTARY | POSITION_TABLE | {"t5", "mt5"}

_MODES = ("greedy_search", "sample", "beam_search", "beam_sample")
_ARGUMENTS = ("custom_generate", "assistant_model", "synced_gpus", "encoder_outputs")
_SETTINGS = (
    "token_healing",
    "low_memory",
    "prefill_chunk_size",
    "output_attentions",
    "output_hidden_states",
)


class Unsupported(Exception):
    """Raised before anything is generated, to hand the call to transformers."""


def refuse(causes: Iterator[str]) -> None:
    if cause := next(causes, None):
        raise Unsupported(cause)


def positions(model: Any) -> int | None:
    """The size of the model's position table, if it has one."""
    config = model.config
    return config.max_position_embeddings if config.model_type in POSITION_TABLE else None


def table_size(model: Any) -> int | None:
    """As `positions`, but also for an architecture that has no fast loop."""
    config = model.config
    if config.model_type in ARCHITECTURES:
        return positions(model)
    tables = {x.num_embeddings for x in model.modules() if isinstance(x, torch.nn.Embedding)}
    limit = getattr(config, "max_position_embeddings", None)
    return limit if limit and tables & {limit, limit + 2} else None  # OPT's has two spare rows


def rope_follows_length(model: Any) -> bool:
    """Whether the longest sequence in a forward pass sets the rotation of them all."""
    kinds = (str(getattr(module, "rope_type", "")) for module in model.modules())
    return any("dynamic" in kind or "longrope" in kind for kind in kinds)


def call_faults(
    model: Any, arguments: Mapping[str, Any], setting: Callable[[str], Any]
) -> Iterator[str]:
    """Those that show before transformers prepares the call."""
    if model.config.model_type not in ARCHITECTURES:
        yield f"the architecture {model.config.model_type} has no fast loop"
    if not backend.candidates(model.device):
        yield f"normfast has no kernels for {model.device.type}"
    if model.dtype not in FLOATS:
        yield f"normfast has no kernels for {model.dtype}"
    for name in (*_ARGUMENTS, "cache", "past_key_values"):
        if arguments.get(name) is not None and arguments[name] is not False:
            yield f"{name} was passed"
    for name in filter(setting, _SETTINGS):
        yield f"{name} is set"
    if setting("cache_implementation") not in (None, "dynamic", "hybrid"):
        yield f"cache_implementation is {setting('cache_implementation')!r}"
    if arguments.get("streamer") is not None and (setting("num_beams") or 1) > 1:
        yield "a streamer was passed with num_beams"


def model_faults(model: Any) -> Iterator[str]:
    """`model` is the one inside any wrapper of peft's."""
    config, name = model.config, type(model).__name__
    if not type(model).__module__.startswith("transformers.models."):
        yield f"{name} is not one of transformers' own classes"
    causal = config.model_type in {*ROTARY, "gpt2"}
    if not name.endswith(("CausalLM", "LMHeadModel") if causal else ("Generation", "MTModel")):
        yield f"{name} has no fast loop"
    if not getattr(config, "is_causal", True) or getattr(
        config, "use_bidirectional_attention", False
    ):
        yield "the model's attention is not causal"
    if getattr(model.prepare_inputs_for_generation, "__self__", None) is not model:
        yield "prepare_inputs_for_generation has been replaced, as it is by prompt tuning"
    rates = (value for key, value in vars(config).items() if "drop" in key)
    if model.training and any(rates):
        yield "the model is in train mode, with dropout: call model.eval()"
    for path, module in model.named_modules():
        if module._modules and "forward" in vars(module):
            yield f"the forward of {path or name} has been replaced"
        if module._forward_pre_hooks_with_kwargs or module._forward_hooks_with_kwargs:
            yield f"{path or name} has a hook on its keywords, as adapter_names adds"


def input_faults(model: Any, config: Any, ids: Tensor, inputs: Mapping[str, Any]) -> Iterator[str]:
    """`inputs` are the forward pass's other arguments, as transformers has prepared them."""
    if (mode := config.get_generation_mode().value) not in _MODES:
        yield f"{mode.replace('_', ' ')} has no fast loop"
    known = {"attention_mask", "use_cache", "logits_to_keep", cache_argument(model)}
    known |= {"encoder_outputs" if model.config.is_encoder_decoder else "position_ids"}
    for name, value in inputs.items():
        if name == "decoder_attention_mask" and value is not None and value.all():
            continue
        if value is not None and name not in known:
            yield f"{name} was passed"
    if not ids.numel():
        yield "the input is empty"
    mask = inputs.get("attention_mask")
    if model.config.is_encoder_decoder:
        shape = inputs["encoder_outputs"][0].shape[:2]
        if mask is not None and not (mask.shape == shape and mask.any(1).all()):
            yield "attention_mask does not fit the source, or hides all of one"
        return
    mask = torch.ones_like(ids) if mask is None else mask.long()
    if mask.shape != ids.shape or (mask[:, -1] != 1).any() or (mask.diff() < 0).any():
        yield "attention_mask is not left padding"
    given = inputs.get("position_ids")
    if given is not None and ((given != mask.cumsum(1) - 1) & mask.bool()).any():
        yield "position_ids do not count each row's tokens from 0"
