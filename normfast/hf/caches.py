"""Going on from one of transformers' caches, and leaving it as transformers would."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from normfast.decoding.cache import States

_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)


def unpackable_cache_reasons(model: Any, cache: Any, rows: int) -> Iterator[str]:
    """Yield each reason why only the model's own forward pass can go on from a caller's cache."""
    if type(cache) is not DynamicCache or any(type(x) not in _LAYERS for x in cache.layers):
        yield f"the {type(cache).__name__} that was passed is not a plain DynamicCache"
    elif cache.offloading or any(getattr(x, "record_past", False) for x in cache.layers):
        yield "the cache that was passed is offloaded, or records its past"
    elif past := cache.get_seq_length():
        lengths = [layer.get_seq_length() for layer in cache.layers]
        wanted = rows, model.dtype, model.device
        if lengths != [past] * model.config.num_hidden_layers or any(
            (len(x), x.dtype, x.device) != wanted for layer in history(cache) for x in layer
        ):
            yield "the cache that was passed differs from the call in layers, rows, dtype or device"


def forgets_sooner(cache: Any, windows: Sequence[float], longest: int) -> bool:
    """Whether a layer would drop tokens that its mask lets through, as a stray `sliding_window` in
    a Llama's config makes it do.
    """
    layers = zip(getattr(cache, "layers", ()), windows, strict=False)
    return any(getattr(x, "sliding_window", longest) < min(window, longest) for x, window in layers)


def forget_last_token(cache: Any) -> None:
    """Crop the cache by a token. If it has lost what came before that token, empty it instead."""
    cache = getattr(cache, "self_attention_cache", cache)
    length = int(cache.get_seq_length())
    if all(
        type(x) in _LAYERS and length < getattr(x, "sliding_window", math.inf) for x in cache.layers
    ):
        cache.crop(-1)
    else:
        for layer in (x for x in cache.layers if isinstance(x, DynamicLayer)):
            layer.is_initialized = False  # or transformers 5.17 would only fill it with zeros
        cache.reset()
    if cache.get_seq_length() == length:
        raise ValueError(
            f"the {type(cache).__name__} holds the whole prompt and cannot be shortened: pass a "
            "cache that lacks at least the prompt's last token"
        )


def history(cache: Any) -> list[States]:
    return [(layer.keys, layer.values) for layer in cache.layers if layer.get_seq_length()]


def hand_back(cache: Any, layers: Sequence[States]) -> None:
    """Make `cache` hold these keys and values of all the columns. A static one takes a copy."""
    for index, (keys, values) in enumerate(layers):
        if type(cache) is not DynamicCache:
            cache.update(keys, values, index)
            continue
        if index == len(cache.layers) or not cache.layers[index].is_initialized:
            cache.update(keys[:, :, :0], values[:, :, :0], index)
        layer, first = cache.layers[index], 0
        if layer.is_sliding:
            layer.cumulative_length, first = keys.shape[2], 1 - layer.sliding_window
        layer.keys, layer.values = keys[:, :, first:], values[:, :, first:]
