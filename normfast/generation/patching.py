"""Making a model's own `generate`, and so `pipeline`, use normfast."""

from typing import TypeVar

from normfast.generation.generate import FastGenerate
from normfast.models.internals import uncompiled

Model = TypeVar("Model")


def patch(model: Model) -> Model:
    """Make `model.generate`, and so `pipeline`, use `normfast.generate`. Nothing else changes.

    Args:
        model: a transformers model, which may be inside peft's or `torch.compile`'s wrapper.

    Returns:
        The same model.

    Raises:
        TypeError: it has no `generate`.

    Example:
        ```python
        model = normfast.patch(AutoModelForCausalLM.from_pretrained("openai-community/gpt2"))
        ```
    """
    inner = uncompiled(model)
    if not hasattr(type(inner), "generate"):
        raise TypeError(f"{type(inner).__name__} has no generate; for a pipeline, patch its .model")
    vars(inner)["generate"] = FastGenerate.of(inner)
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
        if patched.replaced is not None:
            attributes["generate"] = patched.replaced
    return model
