"""What a packed model's attention layers may see, which its config and its modules both say.

transformers builds each mask from the config as it is now, and a layer keeps what the config said
when it was built. normfast's attention takes no mask, so it is exact only while the two agree.
"""

import math
from collections.abc import Iterator
from typing import Any

from normfast.models import internals
from normfast.models.families import ONE_WINDOW


def _layers(model: Any) -> list[Any]:
    """Return the self-attention layers of a decoder-only model, in the order of its blocks."""
    return [
        module
        for module in internals.modules(model)
        if "is_causal" in (state := vars(module))
        and type(module).__module__.startswith("transformers.")
        and "config" in state
        and not state.get("is_cross_attention")
    ]


def _mask_window(layer: Any, index: int) -> float:
    config = layer.config
    kinds = getattr(config, "layer_types", None) or ()
    slides = config.model_type in ONE_WINDOW or (
        "sliding_window" in vars(layer) and "sliding_attention" in kinds[index : index + 1]
    )
    return (config.sliding_window if slides else None) or math.inf


def mask_windows(model: Any) -> list[float]:
    """Return the sliding window of each layer's mask, which is infinite if it has none."""
    return [_mask_window(layer, index) for index, layer in enumerate(_layers(model))]


def declares_bidirectional_attention(config: Any) -> bool:
    is_causal = getattr(config, "is_causal", True)
    return not is_causal or bool(getattr(config, "use_bidirectional_attention", False))


def reasons_for_a_mask(model: Any) -> Iterator[str]:
    """Yield each reason why a model of a packed family needs transformers' attention masks."""
    layers = [] if model.config.is_encoder_decoder else _layers(model)
    configs = [model.config, *(layer.config for layer in layers[:1])]
    if any(map(declares_bidirectional_attention, configs)) or not all(x.is_causal for x in layers):
        yield "the model's attention is not causal"
    for index, layer in enumerate(layers):
        window = _mask_window(layer, index)
        # A layer with no window of its own reads the config's at each call.
        if (vars(layer).get("sliding_window", window) or math.inf) != window:
            yield "its config and its attention layers disagree on the sliding window"
            return
