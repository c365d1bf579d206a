"""Rotary embeddings whose frequencies follow the length of the row: longrope and dynamic ones."""

import math
from typing import Any


def length_limit(module: Any) -> float:
    """Return the length past which a module changes its rotation, or infinity if it never does.

    A rotary embedding keeps its kind and its length from when it was built, whatever the config
    says now. Only longrope reads its limit from there. One that has a limit writes its own buffers.
    """
    if (kinds := vars(module).get("rope_type")) is None:
        return math.inf
    limits = [math.inf]
    for layer_type, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
        if kind == "longrope":
            rope = getattr(vars(module).get("config"), "rope_parameters", None) or {}
            limits.append(rope.get(layer_type, rope).get("original_max_position_embeddings", 0))
        elif "dynamic" in str(kind):
            limits.append(vars(module).get("original_max_seq_len", 0))
    return min(limits)
