"""Each objective turns the sentences' rewards into a weight for every token's cross-entropy."""

from collections.abc import Callable
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from normfast.evaluation.guards import History
from normfast.metrics.classification import THRESHOLD
from normfast.train import holding
from normfast.train.config import Settings
from normfast.train.rollouts import Rollouts


def _kl_coefficient(history: History, settings: Settings) -> float:
    """Raise it once the KL passes its target, since a classifier keeps paying for narrower text."""
    if not history or not settings.kl_target:
        return settings.kl_weight
    recent = history[-holding.RECENT_STEPS :]
    kl = fmean(record["kl"] / max(1, record["length"]) for record in recent)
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
    advantages, targets = holding.leave_one_out(means, samples), list[holding.Target]()
    if settings.hold_length:
        targets += holding.length_targets(rollouts.lengths, history)
    if rollouts.traits is not None:
        worst, fluency = rollouts.worst(rewards), rollouts.fluency
        targets += holding.dodging_targets(rollouts.traits, worst, fluency, samples, history)
    advantages += holding.bonus(advantages, samples, targets)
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
