"""Objectives, which turn a step's rollouts and their tokens' log-probabilities into a loss."""

from dataclasses import dataclass
from statistics import fmean
from typing import Protocol

import torch
from torch import Tensor

from normfast.evaluation.guards import History
from normfast.metrics.classification import THRESHOLD
from normfast.train import holding
from normfast.train.config import Settings
from normfast.train.rollouts import Rollouts


class Objective(Protocol):
    """What `train` takes as its `objective`: any object with this `loss` method.

    The loss is written for a whole step on the CPU, and `train` carries its gradient back through
    the model. So it is the same with micro-batches and in several processes. A completion whose
    tokens all have a gradient of 0 costs no backward pass.

    The object may also have `needs_reference = False`, which spares the starting model's forward
    pass, and `momentum`, which is Adam's first beta and by default 0.9.

    Example:
        ```python
        class Reinforce:
            def loss(self, rollouts, logprobs):
                advantages = rollouts.rewards - rollouts.rewards.mean()
                return -(rollouts.per_token(advantages) * logprobs).mean()


        normfast.train(objective=Reinforce())
        ```
    """

    def loss(self, rollouts: Rollouts, logprobs: Tensor) -> Tensor:
        """Return the scalar to minimise, from the [T] log-probabilities under the current weights.

        In a step's first update they equal `rollouts.logprobs`.
        """


def _kl_coefficient(history: History, settings: Settings) -> float:
    """Raise it once the KL passes its target, since a classifier keeps paying for narrower text."""
    if not history or not settings.kl_target or not settings.kl_weight:
        return settings.kl_weight
    recent = history[-holding.RECENT_STEPS :]
    kl = fmean(record["kl"] / max(1, record["length"]) for record in recent)
    return settings.kl_weight * max(1, kl / settings.kl_target) ** 2


def _held(
    advantages: Tensor, rollouts: Rollouts, rewards: Tensor, history: History, settings: Settings
) -> Tensor:
    """Return the [R] advantages, with the bonus that keeps the guards from failing."""
    samples, targets = settings.samples_per_prompt, list[holding.Target]()
    if settings.hold_length:
        targets += holding.length_targets(rollouts.lengths, history)
    if rollouts.traits is not None:
        worst = rollouts.worst(rollouts.fill_unscored(rewards, samples))
        fluency = rollouts.fluency
        targets += holding.dodging_targets(rollouts.traits, worst, fluency, samples, history)
    return advantages + holding.bonus(advantages, samples, targets)


def _clipped(ratios: Tensor, advantages: Tensor, settings: Settings) -> Tensor:
    """Return PPO's surrogate, which stops paying once a ratio has moved far in its favour."""
    low, high = settings.epsilon, settings.upper_epsilon
    plain = ratios if settings.delta is None else ratios.clamp(max=settings.delta)
    return torch.min(plain * advantages, ratios.clamp(1 - low, 1 + high) * advantages)


def rloo(rollouts: Rollouts, rewards: Tensor, history: History, settings: Settings) -> Tensor:
    """Weigh tokens by REINFORCE with a leave-one-out baseline (Ahmadian et al. 2024).

    A sentence's baseline is the mean, over its prompt's other samples, of their mean sentence.
    As in TRL, a NaN reward gives no advantage, even from its KL, and is left out of the baselines.
    """
    samples, coefficient = settings.samples_per_prompt, _kl_coefficient(history, settings)
    scores = rewards - coefficient * rollouts.sentence_sums(rollouts.logprobs - rollouts.reference)
    floors = rollouts.worst(scores)  # means are taken from there, so that equals give exactly 0
    above = (scores - rollouts.per_sentence(floors)).nan_to_num()
    sums, counts = (
        torch.segment_reduce(x, "sum", lengths=rollouts.sentence_counts)
        for x in (above, scores.isfinite().double())
    )
    means = floors + sums / counts
    advantages = _held(holding.leave_one_out(means, samples), rollouts, rewards, history, settings)
    advantages = rollouts.per_sentence(advantages) + (scores - rollouts.per_sentence(means))
    return rollouts.per_token_of_sentence(advantages.nan_to_num() / rollouts.token_counts.sum())


def peng(rollouts: Rollouts, rewards: Tensor, history: History, settings: Settings) -> Tensor:
    """Weigh tokens as Peng et al. 2020 print it: mean ce * (1 + rho * beta * (1 - C))."""
    beta = max(0.0, 1 - 0.05 * len(history))
    scales = 1 + settings.rho * beta * (rewards < THRESHOLD)
    return rollouts.per_token_of_sentence(scales / rollouts.sentence_tokens / len(rewards))


@dataclass(frozen=True)
class Rloo:
    """In later iterations a completion's weights follow its ratio, and are clipped as in TRL."""

    settings: Settings
    # It steers length and KL by feedback, which swings under the lag of Adam's usual momentum.
    momentum = 0.5

    def loss(self, rollouts: Rollouts, logprobs: Tensor) -> Tensor:
        weights = rloo(rollouts, rollouts.sentence_rewards, rollouts.history, self.settings)
        ratios = rollouts.per_token(rollouts.row_sums(logprobs.detach() - rollouts.logprobs).exp())
        is_clipped = _clipped(ratios, weights, self.settings) < ratios * weights
        return -((ratios * weights).masked_fill(is_clipped, 0) * logprobs).sum()


@dataclass(frozen=True)
class Peng:
    settings: Settings

    def loss(self, rollouts: Rollouts, logprobs: Tensor) -> Tensor:
        weights = peng(rollouts, rollouts.sentence_rewards, rollouts.history, self.settings)
        return -(weights * logprobs).sum()


def _deviation(rewards: Tensor) -> Tensor:
    """Return the sample standard deviation of each row, leaving out its NaNs."""
    squares = (rewards - rewards.nanmean(1, keepdim=True)).square().nansum(1, keepdim=True)
    return (squares / (rewards.isnan().logical_not().sum(1, keepdim=True) - 1)).sqrt()


@dataclass(frozen=True)
class Grpo:
    """Group relative policy optimisation (Shao et al. 2024), as TRL's `GRPOTrainer` computes it."""

    settings: Settings

    @property
    def needs_reference(self) -> bool:
        return bool(self.settings.kl_weight or self.settings.hold_guards)

    @property
    def momentum(self) -> float:
        return Rloo.momentum if self.settings.hold_guards else 0.9

    def advantages(self, rollouts: Rollouts) -> Tensor:
        """Return [R] advantages. They are exactly 0 in a group whose rewards are all equal."""
        settings, groups = self.settings, rollouts.rewards.view(-1, rollouts.samples_per_prompt)
        above = groups - groups.nan_to_num(torch.inf).amin(1, keepdim=True)
        advantages = above - above.nanmean(1, keepdim=True)
        if settings.scale_rewards not in ("none", False):
            is_batch = settings.scale_rewards == "batch"
            advantages /= _deviation(groups.view(1, -1) if is_batch else groups) + 1e-4
        advantages = advantages.flatten().nan_to_num()
        if not settings.hold_guards:
            return advantages
        return _held(advantages, rollouts, rollouts.sentence_rewards, rollouts.history, settings)

    def _shares(self, rollouts: Rollouts) -> Tensor:
        """Return what each token of a row counts for in the loss, as [R]."""
        settings, counts = self.settings, rollouts.token_counts
        kept = ~(rollouts.truncated & settings.mask_truncated_completions)
        if settings.loss_type == "grpo":
            return kept / (counts * len(counts))
        if settings.loss_type == "dr_grpo":
            return kept / (settings.max_new_tokens * len(counts))
        return kept / counts[kept].sum().clamp(min=1)

    def loss(self, rollouts: Rollouts, logprobs: Tensor) -> Tensor:
        settings, advantages = self.settings, rollouts.per_token(self.advantages(rollouts))
        log_ratios = levelled = logprobs - rollouts.logprobs
        if settings.importance_sampling_level == "sequence":
            levelled = rollouts.per_token(rollouts.row_sums(log_ratios) / rollouts.token_counts)
        if settings.loss_type == "cispo":
            weights = levelled.detach().exp().clamp(max=settings.upper_epsilon)
            losses = -weights * advantages * logprobs
        else:
            losses = -_clipped(levelled.exp(), advantages, settings)
        if coefficient := _kl_coefficient(rollouts.history, settings):
            gap = rollouts.reference - logprobs
            kl = gap.expm1() - gap  # Schulman's k3
            if settings.use_bias_correction_kl:
                kl = kl * log_ratios.exp()
            losses = losses + coefficient * kl
        return (losses * rollouts.per_token(self._shares(rollouts))).sum()


def objective_of(settings: Settings) -> Objective:
    if not isinstance(given := settings.objective, str):
        return given  # type: ignore[no-any-return]
    kinds: dict[str, type[Rloo | Grpo | Peng]] = {"rloo": Rloo, "grpo": Grpo, "peng": Peng}
    return kinds[given](settings)
