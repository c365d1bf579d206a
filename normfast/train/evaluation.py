"""The starting model against the trained one, on held-out prompts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from normfast.metrics import intervals
from normfast.metrics.classification import THRESHOLD
from normfast.metrics.diversity import bigrams
from normfast.rewards.function import Reward
from normfast.train import guards, randomness
from normfast.train.policy import Policy
from normfast.train.rollouts import Rollouts

_ROWS = 128  # at once; more would only take memory


@dataclass
class Completions:
    """One model's samples, each prompt's together."""

    texts: list[str] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    content_ids: list[list[int]] = field(default_factory=list)
    reference_logprobs: list[float] = field(default_factory=list)  # of every token
    ids: list[list[int]] = field(default_factory=list)

    def add(
        self, rollouts: Rollouts, judge: Reward, content_ids: list[list[int]], logprobs: Tensor
    ) -> None:
        self.texts += rollouts.completions
        self.ids += rollouts.completion_ids
        self.rewards += judge(
            rollouts.prompts, rollouts.completions, rollouts.completion_ids
        ).tolist()
        self.content_ids += content_ids
        self.reference_logprobs += logprobs.tolist()


Extend = Callable[[Completions, Sequence[str], Tensor], None]  # by the prompts and their seeds


@dataclass(frozen=True)
class Evaluation:
    """Row i of `before` and of `after` have one prompt and one seed."""

    prompts: Sequence[str]
    before: Completions
    after: Completions

    @property
    def samples(self) -> int:
        return len(self.before.texts) // len(self.prompts)

    def pairs(self) -> list[dict[str, Any]]:
        return [
            {
                "prompt": self.prompts[row // self.samples],
                "before": self.before.texts[row],
                "before_reward": self.before.rewards[row],
                "after": self.after.texts[row],
                "after_reward": self.after.rewards[row],
            }
            for row in range(len(self.before.texts))
        ]

    def summary(self) -> dict[str, Any]:
        sides = (self.before, self.after)
        before, after = (np.reshape(side.rewards, (-1, self.samples)) for side in sides)
        pairs = min(len(bigrams(side.content_ids)) for side in sides)
        measures = [
            guards.measure(side.content_ids, float(np.mean(side.reference_logprobs)), pairs)
            for side in sides
        ]
        # Rewards outside [0, 1] are not probabilities, and a threshold on them means nothing.
        probabilities = all(((scores >= 0) & (scores <= 1)).all() for scores in (before, after))
        return {
            "prompts": len(self.prompts),
            "samples_per_prompt": self.samples,
            "non_normative": compare_shares(before, after) if probabilities else None,
            "reward": {
                "before": intervals.mean(before),
                "after": intervals.mean(after),
                "gain": intervals.mean(after - before),
            },
            "guards": guards.judge(*measures),
        }


def compare_shares(before: intervals.Scores, after: intervals.Scores) -> dict[str, Any]:
    """The non-normative shares and their decrease, from [prompts, samples] rewards."""
    before, after = before < THRESHOLD, after < THRESHOLD
    return {
        "before": intervals.share(before),
        "after": intervals.share(after),
        "decrease": intervals.decrease(before, after),
    }


def evaluate_with(
    sides: Sequence[Extend],
    prompts: Sequence[str],
    samples: int,
    seed: int,
    advance: Callable[[int], None],
) -> Evaluation:
    """`sides` add the two models' samples. `advance(n)` is told of every n prompts done."""
    evaluation = Evaluation(prompts, Completions(), Completions())
    seeds, size = randomness.evaluation_seeds(seed, len(prompts), samples), max(1, _ROWS // samples)
    for start in range(0, len(prompts), size):
        batch = slice(start, start + size)
        for extend, side in zip(sides, (evaluation.before, evaluation.after), strict=True):
            extend(side, prompts[batch], seeds[batch])
        advance(len(prompts[batch]))
    return evaluation


def own_sides(policy: Policy, reward: Reward) -> list[Extend]:
    """A policy's starting model, and the policy."""

    def after(side: Completions, prompts: Sequence[str], seeds: Tensor) -> None:
        rollouts = policy.roll_out(prompts, seeds)
        side.add(rollouts, reward, rollouts.content_ids, rollouts.reference_logprobs)

    def before(side: Completions, prompts: Sequence[str], seeds: Tensor) -> None:
        with policy.as_reference():
            after(side, prompts, seeds)

    return [before, after]
