"""Making a model's own `generate`, and so `pipeline`, use normfast."""

from typing import TypeVar

from normfast.hf.generate import FastGenerate

Model = TypeVar("Model")


def patch(model: Model) -> Model:
    """Make `model.generate` be `normfast.generate`, and return the model. Nothing else changes."""
    if not hasattr(type(model), "generate"):
        raise TypeError(f"{type(model).__name__} has no generate; for a pipeline, patch its .model")
    if not isinstance(vars(model).get("generate"), FastGenerate):
        vars(model)["generate"] = FastGenerate(model)
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`, if it was done, and return the model."""
    if isinstance(patched := vars(model).get("generate"), FastGenerate):
        del vars(model)["generate"]
        if patched.replaced is not None:
            vars(model)["generate"] = patched.replaced
    return model
