"""The families of models that normfast knows, by transformers' `model_type`.

A family that is not listed still runs, the general way. The tests hold every claim in this table
to the results of transformers itself.
"""

from dataclasses import dataclass, replace
from typing import Any

from normfast.models.families import descriptions
from normfast.models.families.descriptions import Description


@dataclass(frozen=True, kw_only=True)
class Family:
    """What is known of a family.

    Attributes:
        packed: tokens meet only in causal attention, which goes through transformers' attention
            interface and is told of any window. So the model can run on normfast's attention.
        left_padding: padding on the left does not change a row's logits.
        cache: transformers can give it a cache. If not, each step reads the whole row again.
        experts: a router chooses the experts on the host, which a CUDA graph cannot replay.
        encoder_decoder: the entry is for the whole model, and not for its decoder used alone.
        description: where its blocks keep their parts, if the native block can run them.
    """

    packed: bool = False
    left_padding: bool = False
    cache: bool = True
    experts: bool = False
    encoder_decoder: bool = False
    description: Description | None = None


_DENSE = Family(packed=True, left_padding=True)
_EXPERTS = Family(packed=True, left_padding=True, experts=True)
_ENCODER_DECODER = Family(packed=True, encoder_decoder=True)
_PADDED = Family(left_padding=True)

_DESCRIBED = {
    "gemma": descriptions.GEMMA,
    "gemma2": descriptions.GEMMA2,
    "gemma3_text": descriptions.GEMMA3,
    "gpt2": descriptions.GPT2,
    "gpt_neox": descriptions.GPT_NEOX,
    "granite": descriptions.GRANITE,
    "llama": descriptions.LLAMA,
    "mistral": descriptions.MISTRAL,
    "olmo2": descriptions.OLMO2,
    "phi3": descriptions.PHI3,
    "qwen2": descriptions.QWEN2,
    "qwen3": descriptions.QWEN3,
    "smollm3": descriptions.SMOLLM3,
}

FAMILIES = {
    **{name: replace(_DENSE, description=found) for name, found in _DESCRIBED.items()},
    **dict.fromkeys(["cohere", "olmo3", "phi", "stablelm", "starcoder2"], _DENSE),
    **dict.fromkeys(["mixtral", "qwen3_moe"], _EXPERTS),
    **dict.fromkeys(["t5", "mt5", "bart", "mbart", "marian", "pegasus"], _ENCODER_DECODER),
    **dict.fromkeys(["gemma3", "gemma4", "gemma4_text", "gpt_oss", "lfm2", "lfm2_moe"], _PADDED),
    **dict.fromkeys(["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "qwen2_moe"], _PADDED),
    **dict.fromkeys(["deepseek_v3", "falcon", "glm4", "glm4_moe", "olmoe", "opt"], _PADDED),
    "blt": Family(cache=False),
}
# In these packed families every layer's mask has the config's `sliding_window`. In any other, only
# a layer that has a window of its own can have one, where the config's `layer_types` say so.
ONE_WINDOW = {"mistral", "mixtral", "phi3", "qwen3_moe", "starcoder2"}


def family_of(model: Any) -> Family:
    """Return what is known of the model's family, which may be nothing."""
    family = FAMILIES.get(model.config.model_type, Family())
    return family if family.encoder_decoder == model.config.is_encoder_decoder else Family()
