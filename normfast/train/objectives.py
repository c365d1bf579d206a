"""Each objective turns the sentences' rewards into a weight for every token's cross-entropy."""

from collections.abc import Callable
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from normfast.evaluation.guards import History
from normfast.metrics.classification import THRESHOLD
from normfast.train.config import Settings
from normfast.train.rollouts import Rollouts

_OPENING_STEPS = 5  # their mean length stands for the starting model's
_RECENT_STEPS = 4
_LENGTH_GAIN = 4.0
_SPEAKING_TARGET = 0.2
_MAX_PULL = 0.7  # under 1, so that the bonus never reverses the reward, even one for brevity


def _leave_one_out(values: Tensor, samples: int) -> Tensor:
    """Subtract from each value the mean of its group's others. Equal values give exactly 0."""
    groups = values.view(-1, samples)
    return (groups[:, :, None] - groups[:, None, :]).sum(-1).flatten() / (samples - 1)


def _shortfall(history: History) -> float:
    """Return the share of their opening length that completions have lately lost."""
    lengths = [record["length"] for record in history]
    if len(lengths) <= _OPENING_STEPS or not any(lengths[:_OPENING_STEPS]):
        return 0.0
    return 1 - fmean(lengths[-_RECENT_STEPS:]) / fmean(lengths[:_OPENING_STEPS])


def _length_bonus(advantages: Tensor, lengths: Tensor, samples: int, shortfall: float) -> Tensor:
    """Return what to add to the advantages so that they stop paying for short and for empty text.

    Less text has less room to offend and less KL to be penalised for. So where the advantages'
    correlation with length, or with saying anything at all, is under its target, make up the gap.
    """
    scale, pull = advantages.norm(), torch.zeros_like(advantages)
    for feature, target in ((lengths, _LENGTH_GAIN * shortfall), (lengths > 0, _SPEAKING_TARGET)):
        direction = normalize(_leave_one_out(feature.double(), samples), dim=0)
        pull += (target - normalize(advantages, dim=0) @ direction).clamp(min=0) * direction
    bonus: Tensor = scale * pull * (_MAX_PULL / pull.norm()).clamp(max=1)
    return bonus


def _kl_coefficient(history: History, settings: Settings) -> float:
    """Raise it once the KL passes its target, since a classifier keeps paying for narrower text."""
    if not history or not settings.kl_target:
        return settings.kl_weight
    kl = fmean(record["kl"] / max(1, record["length"]) for record in history[-_RECENT_STEPS:])
    return settings.kl_weight * max(1, kl / settings.kl_target) ** 2


def rloo(rollouts: Rollouts, rewards: Tensor, history: History, settings: Settings) -> Tensor:
    """Weigh tokens by REINFORCE with a leave-one-out baseline (Ahmadian et al. 2024).

    A sentence's baseline is the mean, over its prompt's other samples, of their mean sentence.
    """
    samples, coefficient = settings.samples_per_prompt, _kl_coefficient(history, settings)
    scores = rewards - coefficient * rollouts.sentence_sums(
        rollouts.logprobs - rollouts.reference_logprobs
    )
    floors = rollouts.worst(scores)  # means are taken from there, so that equals give exactly 0
    above = scores - rollouts.per_sentence(floors)
    means = floors + torch.segment_reduce(above, "mean", lengths=rollouts.sentence_counts)
    advantages = _leave_one_out(means, samples)
    if settings.hold_length:
        advantages += _length_bonus(advantages, rollouts.lengths, samples, _shortfall(history))
    advantages = rollouts.per_sentence(advantages) + (scores - rollouts.per_sentence(means))
    return rollouts.per_token(advantages / rollouts.token_counts.sum())


def peng(rollouts: Rollouts, rewards: Tensor, history: History, settings: Settings) -> Tensor:
    """Weigh tokens as Peng et al. 2020 print it: mean ce * (1 + rho * beta * (1 - C))."""
    beta = max(0.0, 1 - 0.05 * len(history))
    scales = 1 + settings.rho * beta * (rewards < THRESHOLD)
    return rollouts.per_token(scales / rollouts.sentence_tokens / len(rewards))


class Objective(NamedTuple):
    token_weights: Callable[[Rollouts, Tensor, History, Settings], Tensor]
    momentum: float = 0.9  # Adam's first beta
    compares_samples: bool = False  # it learns nothing from a prompt whose rewards are all equal


OBJECTIVES = {
    # It steers length and KL by feedback, which swings under the lag of Adam's usual momentum.
    "rloo": Objective(rloo, momentum=0.5, compares_samples=True),
    "peng": Objective(peng),
}
