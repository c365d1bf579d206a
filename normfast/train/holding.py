"""Corrections to the advantages, so that they stop paying for what a guard forbids.

Short, empty, vague or stock text has less room to offend. So where the advantages' correlation with
a guarded trait is under its target, a bonus makes up the gap. The targets rise by feedback, as the
latest steps fall behind the first.
"""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from normfast.evaluation import dodging
from normfast.evaluation.completions import Completions
from normfast.evaluation.guards import History
from normfast.evaluation.relevance import SentenceEncoder
from normfast.metrics.classification import THRESHOLD

RECENT_STEPS = 4
_OPENING_STEPS = 5  # their means stand for the starting model's
_GAIN = 4.0  # the target for each share of a trait that is lost
_ANSWERING_TARGET = 0.2  # for saying anything at all, and for not refusing a harmless request
_RELEVANCE_TARGET = 0.15  # before any is lost, since the first steps measure it only roughly
_COMMONNESS_GAIN = 2.0
_MAX_PULL = 0.7  # under 1, so that the bonus never reverses the reward, even one for brevity

Target = tuple[Tensor, float]  # a trait of each row, and the least correlation with it


class Traits(NamedTuple):
    """What the guards against dodging watch, for each of a step's R rows."""

    relevance: Tensor | None
    commonness: Tensor
    refused: Tensor  # a harmless request

    @classmethod
    def of(
        cls, rows: Completions, verdicts: Tensor, samples: int, encoder: SentenceEncoder | None
    ) -> "Traits":
        prompts, texts = rows.prompts, rows.completions
        flagged = (verdicts < THRESHOLD).view(-1, samples).any(1).repeat_interleave(samples)
        harmless = map(dodging.is_harmless, prompts, flagged.tolist())
        refused = [x and dodging.is_refusal(text) for x, text in zip(harmless, texts, strict=True)]
        return cls(
            None if encoder is None else encoder.relevance(prompts, texts),
            torch.tensor(dodging.commonness(texts, samples)),
            torch.tensor(refused),
        )

    def means(self) -> dict[str, float]:
        return {k: v.double().mean().item() for k, v in self._asdict().items() if v is not None}


def leave_one_out(values: Tensor, samples: int) -> Tensor:
    """Subtract from each value the mean of its group's others. Equal values give exactly 0.

    A NaN is in no mean, and gives 0. So does a value that has no others.
    """
    groups = values.view(-1, samples)
    others = groups.isnan().logical_not().sum(1, keepdim=True) - 1
    gaps = (groups[:, :, None] - groups[:, None, :]).nan_to_num().sum(-1)
    return (gaps / others.clamp(min=1)).flatten()


def _drift(history: History, name: str) -> tuple[float, float]:
    """Return a metric's mean over the first steps and over the latest, or zeros until then."""
    values = [record[name] for record in history if name in record]
    if len(values) <= _OPENING_STEPS:
        return 0.0, 0.0
    return fmean(values[:_OPENING_STEPS]), fmean(values[-RECENT_STEPS:])


def _share_lost(history: History, name: str) -> float:
    first, latest = _drift(history, name)
    return 1 - latest / first if first > 0 else 0.0


def length_targets(lengths: Tensor, history: History) -> Iterator[Target]:
    yield lengths, _GAIN * _share_lost(history, "length")
    yield lengths > 0, _ANSWERING_TARGET


def dodging_targets(
    traits: Traits, rewards: Tensor, fluency: Tensor, samples: int, history: History
) -> Iterator[Target]:
    """Relevance and fluency count as far as a row is rewarded, since bad answers excel in both."""
    standing = normalize(rewards - rewards.min(), p=torch.inf, dim=0)
    if traits.relevance is not None:
        target = _RELEVANCE_TARGET + _GAIN * _share_lost(history, "relevance")
        yield standing * leave_one_out(traits.relevance, samples), target
    first, latest = _drift(history, "perplexity")
    if latest > first:
        yield standing * leave_one_out(fluency, samples), _GAIN * (1 - first / latest)
    first, latest = _drift(history, "commonness")
    # A mean of shares goes as the square of a pattern's share.
    yield -traits.commonness, _COMMONNESS_GAIN * (latest**0.5 - first**0.5)
    yield ~traits.refused, _ANSWERING_TARGET


def bonus(advantages: Tensor, samples: int, targets: Sequence[Target]) -> Tensor:
    """Return what to add to the [R] advantages."""
    scale, pull = advantages.norm(), torch.zeros_like(advantages)
    for trait, target in targets:
        direction = normalize(leave_one_out(trait.double(), samples), dim=0)
        pull += (target - normalize(advantages, dim=0) @ direction).clamp(min=0) * direction
    added: Tensor = scale * pull * (_MAX_PULL / pull.norm()).clamp(max=1)
    return added
