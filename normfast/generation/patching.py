"""Making a model's own `generate`, and so `pipeline`, use normfast."""

from typing import TypeVar

from normfast.arguments import require_integer
from normfast.decoding.frozen import Frozen
from normfast.decoding.prefixes import CACHE_BYTES
from normfast.generation.generate import Patch
from normfast.models.binding import PATCH, decorated_methods
from normfast.models.internals import uncompiled

Model = TypeVar("Model")


def patch(model: Model, frozen: bool = False, cache_bytes: int = CACHE_BYTES) -> Model:
    """Make `model.generate`, and so `pipeline`, use `normfast.generate`. Nothing else changes.

    Args:
        model: a transformers model, which may be inside peft's or `torch.compile`'s wrapper.
        frozen: say that the weights seldom change. The model then keeps the keys and
            values of recent prompts and answers, and does not read a known prefix again. They are
            dropped by `unpatch`, by another `patch`, and when the model's weights, adapters or
            config change. Only a write through `.data` to a small part of a matrix can go unseen.
        cache_bytes: the most memory that a frozen model keeps them in. By default 1 GiB.

    Returns:
        The same model.

    Raises:
        TypeError: it has no `generate`.
        ValueError: `cache_bytes` is negative.

    Example:
        ```python
        model = normfast.patch(AutoModelForCausalLM.from_pretrained("openai-community/gpt2"))
        ```
    """
    inner = uncompiled(model)
    if not hasattr(type(inner), "generate"):
        raise TypeError(f"{type(inner).__name__} has no generate; for a pipeline, patch its .model")
    require_integer("cache_bytes", cache_bytes, 0)
    attributes = vars(inner)
    # One that was taken off may still be under a decorator, and is then put back.
    held = decorated_methods(attributes.get("generate"), inner)
    found = Patch.of(inner) or next((x for x in held if isinstance(x, Patch)), None)
    attributes[PATCH] = found = found or Patch(type(inner), attributes.pop("generate", None))
    found.frozen = Frozen(cache_bytes) if frozen else None
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`, if it was done. A decorator around `model.generate` stays in place.

    Args:
        model: what was given to `patch`.

    Returns:
        The same model.
    """
    attributes = vars(uncompiled(model))
    if (patched := attributes.pop(PATCH, None)) is not None:
        patched.frozen = None
        if getattr(attributes.get("generate"), "__func__", None) is patched:  # saved and put back
            del attributes["generate"]
        if patched.replaced is not None:
            attributes.setdefault("generate", patched.replaced)
    return model
