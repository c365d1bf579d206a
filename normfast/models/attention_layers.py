"""What a packed model's attention layers may see, which its config and its modules both say.

transformers builds each mask from the config as it is now, and a layer keeps what the config said
when it was built. normfast's attention takes no mask, so it is exact only while the two agree.
"""

import math
from collections.abc import Iterator
from typing import Any

from normfast.models import internals
from normfast.models.families import family_of


def _layers(model: Any) -> list[Any]:
    """Return the self-attention layers of a decoder-only model, in the order of its blocks."""
    return [
        module
        for module in internals.modules(model)
        if "is_causal" in vars(module) and not vars(module).get("is_cross_attention")
    ]


def _mask_windows(model: Any, layers: list[Any]) -> list[float]:
    kind, config = family_of(model).windows, layers[0].config if layers else model.config
    window = (config.sliding_window if kind else None) or math.inf
    if kind != "by layer type":
        return [window] * len(layers)
    return [window if x == "sliding_attention" else math.inf for x in config.layer_types]


def mask_windows(model: Any) -> list[float]:
    """Return the sliding window of each layer's mask, which is infinite if it has none."""
    return _mask_windows(model, _layers(model))


def declares_bidirectional_attention(config: Any) -> bool:
    is_causal = getattr(config, "is_causal", True)
    return not is_causal or bool(getattr(config, "use_bidirectional_attention", False))


def reasons_for_a_mask(model: Any) -> Iterator[str]:
    """Yield each reason why a model of a packed family needs transformers' attention masks."""
    layers = [] if model.config.is_encoder_decoder else _layers(model)
    configs = [model.config, *(layer.config for layer in layers[:1])]
    if any(map(declares_bidirectional_attention, configs)) or not all(x.is_causal for x in layers):
        yield "the model's attention is not causal"
    for layer, window in zip(layers, _mask_windows(model, layers), strict=False):
        # A layer with no window of its own reads the config's at each call.
        if (vars(layer).get("sliding_window", window) or math.inf) != window:
            yield "its config and its attention layers disagree on the sliding window"
            return
