"""Fast, exact sampling for transformers models, and reinforcement learning on top of it."""

import importlib
from typing import TYPE_CHECKING, Any

import torch  # noqa: F401  (first, so that the kernels find torch's OpenMP runtime loaded)

from normfast.ops.beam_step import beam_step
from normfast.ops.cross_entropy import scaled_cross_entropy
from normfast.ops.linear_cross_entropy import linear_scaled_cross_entropy
from normfast.ops.sample import filter_logits, sample
from normfast.ops.token_logprobs import token_logprobs
from normfast.version import __version__ as __version__

if TYPE_CHECKING:
    from normfast import metrics
    from normfast.benchmarks.run import bench
    from normfast.critics.committee import Committee
    from normfast.critics.readers import RewardCritic
    from normfast.data.labelled import Schema
    from normfast.evaluation.evaluate import evaluate
    from normfast.evaluation.guards import GuardWarning
    from normfast.generation.explain import explain
    from normfast.generation.generate import FallbackWarning, generate
    from normfast.generation.patching import patch, unpatch
    from normfast.generation.summary import summarize
    from normfast.hf.processors import TruncationWarper
    from normfast.models.load import load_quantized
    from normfast.models.quantization import quantize
    from normfast.recipes.run import run
    from normfast.report.ratings import export_ratings, read_ratings
    from normfast.rewards.classifier import ClassifierReward
    from normfast.rewards.judging import evaluate_classifier, score_sentences
    from normfast.studies.run import study
    from normfast.supervised.classifier import train_classifier
    from normfast.supervised.critics import train_critics
    from normfast.supervised.finetune import finetune
    from normfast.supervised.flow_critic import train_flow_critic
    from normfast.train.hub import push_to_hub
    from normfast.train.loop import train
    from normfast.train.objectives import Objective
    from normfast.train.rollouts import Rollouts

__all__ = [
    "ClassifierReward",
    "Committee",
    "FallbackWarning",
    "GuardWarning",
    "Objective",
    "RewardCritic",
    "Rollouts",
    "Schema",
    "TruncationWarper",
    "beam_step",
    "bench",
    "evaluate",
    "evaluate_classifier",
    "explain",
    "export_ratings",
    "filter_logits",
    "finetune",
    "generate",
    "linear_scaled_cross_entropy",
    "load_quantized",
    "metrics",
    "patch",
    "push_to_hub",
    "quantize",
    "read_ratings",
    "run",
    "sample",
    "scaled_cross_entropy",
    "score_sentences",
    "study",
    "summarize",
    "token_logprobs",
    "train",
    "train_classifier",
    "train_critics",
    "train_flow_critic",
    "unpatch",
]
_HOMES = {
    "ClassifierReward": "rewards.classifier",
    "Committee": "critics.committee",
    "FallbackWarning": "generation.generate",
    "GuardWarning": "evaluation.guards",
    "RewardCritic": "critics.readers",
    "Objective": "train.objectives",
    "Rollouts": "train.rollouts",
    "push_to_hub": "train.hub",
    "Schema": "data.labelled",
    "TruncationWarper": "hf.processors",
    "bench": "benchmarks.run",
    "evaluate": "evaluation.evaluate",
    "evaluate_classifier": "rewards.judging",
    "explain": "generation.explain",
    "export_ratings": "report.ratings",
    "finetune": "supervised.finetune",
    "generate": "generation.generate",
    "load_quantized": "models.load",
    "patch": "generation.patching",
    "quantize": "models.quantization",
    "read_ratings": "report.ratings",
    "run": "recipes.run",
    "score_sentences": "rewards.judging",
    "study": "studies.run",
    "summarize": "generation.summary",
    "train_classifier": "supervised.classifier",
    "train_critics": "supervised.critics",
    "train_flow_critic": "supervised.flow_critic",
    "unpatch": "generation.patching",
}


def __getattr__(name: str) -> Any:
    """Import on first use the names that need transformers."""
    if name in ("metrics", "train"):
        return importlib.import_module(f"normfast.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"normfast.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'normfast' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
