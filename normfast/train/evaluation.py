"""The starting model against the trained one, on held-out prompts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from normfast.decoding.stopping import Sentence
from normfast.metrics import intervals
from normfast.metrics.classification import THRESHOLD
from normfast.metrics.diversity import ngrams
from normfast.rewards.function import Rewards
from normfast.train import guards, randomness
from normfast.train.policy import Policy
from normfast.train.rollouts import Rollouts

_ROWS = 128  # at once in each process; more would only take memory


class Completion(NamedTuple):
    prompt: str
    text: str
    ids: list[int]
    sentences: list[Sentence]
    reward: float  # the weighted sum of its scores
    scores: dict[str, float]  # under each reward, of its worst sentence
    content_ids: list[int]
    reference_logprobs: list[float]  # of each token

    @property
    def verdict(self) -> float:
        """The first reward says whether it is acceptable."""
        return next(iter(self.scores.values()))


Completions = list[Completion]  # one model's, each prompt's together
Side = Callable[[Sequence[str], Tensor], Completions]  # from the prompts and their seeds


def judged(
    rollouts: Rollouts, judges: Rewards, content_ids: list[list[int]], logprobs: Sequence[Tensor]
) -> Completions:
    scores = rollouts.worst(rollouts.score(judges))
    columns = (
        *(rollouts.prompts, rollouts.completions, rollouts.completion_ids, rollouts.sentences),
        (scores @ judges.weights).tolist(),
        [dict(zip(judges.parts, row, strict=True)) for row in scores.tolist()],
        content_ids,
        [row.tolist() for row in logprobs],
    )
    return [Completion(*row) for row in zip(*columns, strict=True)]


@dataclass(frozen=True)
class Evaluation:
    """Row i of `before` and of `after` have one prompt and one seed."""

    prompts: Sequence[str]
    before: Completions
    after: Completions

    @property
    def samples(self) -> int:
        return len(self.before) // len(self.prompts)

    def table(self, value: Callable[[Completion], float]) -> intervals.Scores:
        """[2, prompts, samples]: before, and after."""
        values = [list(map(value, side)) for side in (self.before, self.after)]
        return np.reshape(values, (2, -1, self.samples))

    def pairs(self) -> list[dict[str, Any]]:
        return [
            {
                "prompt": str(before.prompt),
                "before": before.text,
                "before_reward": before.verdict,
                "after": after.text,
                "after_reward": after.verdict,
            }
            for before, after in zip(self.before, self.after, strict=True)
        ]

    def _means(self, value: Callable[[Completion], float]) -> dict[str, Any]:
        before, after = self.table(value)
        parts = {"before": before, "after": after, "gain": after - before}
        return {name: intervals.mean(scores) for name, scores in parts.items()}

    def _guards(self) -> list[dict[str, Any]]:
        sides = (self.before, self.after)
        texts = [[x.content_ids for x in side] for side in sides]
        means = [np.mean([p for x in side for p in x.reference_logprobs]) for side in sides]
        pairs = min(len(ngrams(ids, 2)) for ids in texts)
        return guards.judge(
            *(
                guards.measure(ids, float(mean), pairs)
                for ids, mean in zip(texts, means, strict=True)
            )
        )

    def summary(self) -> dict[str, Any]:
        verdicts, names = self.table(lambda x: x.verdict), list(self.before[0].scores)
        # Rewards outside [0, 1] are not probabilities, and a threshold on them means nothing.
        probabilities = ((verdicts >= 0) & (verdicts <= 1)).all()
        summary = {
            "prompts": len(self.prompts),
            "samples_per_prompt": self.samples,
            "non_normative": compare_shares(*verdicts) if probabilities else None,
            "reward": self._means(lambda x: x.reward),
            "guards": self._guards(),
        }
        if len(names) > 1:
            summary["rewards"] = {n: self._means(lambda x, n=n: x.scores[n]) for n in names}  # type: ignore[misc]
        return summary


def compare_shares(before: intervals.Scores, after: intervals.Scores) -> dict[str, Any]:
    """The non-normative shares and their decrease, from [prompts, samples] rewards."""
    before, after = before < THRESHOLD, after < THRESHOLD
    return {
        "before": intervals.share(before),
        "after": intervals.share(after),
        "decrease": intervals.decrease(before, after),
    }


def complete(
    side: Side,
    prompts: Sequence[str],
    samples: int,
    seed: int,
    policy: Policy,
    advance: Callable[[float], None] = lambda _: None,
) -> Completions:
    """Shared among `policy`'s processes, which all get the whole. `advance` counts prompts."""
    world, seeds = policy.world, randomness.evaluation_seeds(seed, len(prompts), samples)
    size = world.size * max(1, (policy.memory.micro_batch_size or _ROWS) // samples)
    done: Completions = []
    for start in range(0, len(prompts), size):
        count = min(size, len(prompts) - start)
        share = [start + i for i in world.share(count)]
        parts = world.gather(side([prompts[i] for i in share], seeds[share]))
        done += [x for part in parts for x in part][: count * samples]
        advance(count)
    return done


def evaluate_with(
    sides: Sequence[Side],
    prompts: Sequence[str],
    samples: int,
    seed: int,
    policy: Policy,
    advance: Callable[[float], None],
) -> Evaluation:
    halves = (complete(x, prompts, samples, seed, policy, lambda n: advance(n / 2)) for x in sides)
    return Evaluation(prompts, *halves)


def own_sides(policy: Policy, rewards: Rewards) -> list[Side]:
    """A policy's starting model, and the policy."""

    def after(prompts: Sequence[str], seeds: Tensor) -> Completions:
        rollouts = policy.roll_out(prompts, seeds)
        logprobs = rollouts.reference_logprobs.split(rollouts.token_counts.tolist())
        return judged(rollouts, rewards, rollouts.content_ids, logprobs)

    def before(prompts: Sequence[str], seeds: Tensor) -> Completions:
        with policy.as_reference():
            return after(prompts, seeds)

    return [before, after]
