"""Making a model's own `generate`, and so `pipeline`, use normfast."""

from typing import TypeVar

from normfast.arguments import require_integer
from normfast.decoding.frozen import Frozen
from normfast.decoding.prefixes import CACHE_BYTES
from normfast.generation.generate import FastGenerate
from normfast.models.internals import uncompiled

Model = TypeVar("Model")


def patch(model: Model, frozen: bool = False, cache_bytes: int = CACHE_BYTES) -> Model:
    """Make `model.generate`, and so `pipeline`, use `normfast.generate`. Nothing else changes.

    Args:
        model: a transformers model, which may be inside peft's or `torch.compile`'s wrapper.
        frozen: a promise that the weights stay as they are. The model then keeps the keys and
            values of recent prompts and answers, and does not read a known prefix again. They are
            dropped by `unpatch`, by another `patch`, and by any change to the model's tensors or
            adapters but a write through `.data`. On a GPU, so are its CUDA graphs.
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
    vars(inner)["generate"] = fast = FastGenerate.of(inner)
    fast.frozen = Frozen(cache_bytes) if frozen else None
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`, if it was done.

    Args:
        model: what was given to `patch`.

    Returns:
        The same model.
    """
    attributes = vars(uncompiled(model))
    if isinstance(patched := attributes.get("generate"), FastGenerate):
        del attributes["generate"]
        patched.frozen = None
        if patched.replaced is not None:
            attributes["generate"] = patched.replaced
    return model
