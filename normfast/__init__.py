"""Fast, exact sampling for transformers models, and reinforcement learning on top of it."""

import importlib
from typing import TYPE_CHECKING, Any

import torch  # noqa: F401  (first, so that the kernels find torch's OpenMP runtime loaded)

from normfast.ops.beam_step import beam_step
from normfast.ops.cross_entropy import scaled_cross_entropy
from normfast.ops.linear_cross_entropy import linear_scaled_cross_entropy
from normfast.ops.sample import filter_logits, sample

if TYPE_CHECKING:
    from normfast.hf.generate import generate
    from normfast.hf.patching import patch, unpatch
    from normfast.hf.processors import TruncationWarper
    from normfast.rewards.classifier import ClassifierReward
    from normfast.train.loop import train

__version__ = "0.1.0"
__all__ = [
    "ClassifierReward",
    "TruncationWarper",
    "beam_step",
    "filter_logits",
    "generate",
    "linear_scaled_cross_entropy",
    "patch",
    "sample",
    "scaled_cross_entropy",
    "train",
    "unpatch",
]
_HOMES = {
    "ClassifierReward": "rewards.classifier",
    "TruncationWarper": "hf.processors",
    "generate": "hf.generate",
    "patch": "hf.patching",
    "unpatch": "hf.patching",
}


def __getattr__(name: str) -> Any:
    """What needs transformers loads on first use."""
    if name == "train":
        return importlib.import_module("normfast.train")
    if name in _HOMES:
        return getattr(importlib.import_module(f"normfast.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'normfast' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
