"""The starting model against the trained one, on held-out prompts."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from normfast.decoding import seeds as randomness
from normfast.decoding.stopping import Sentence
from normfast.evaluation import guards
from normfast.metrics import intervals
from normfast.metrics.classification import THRESHOLD
from normfast.metrics.diversity import ngrams
from normfast.rewards.function import Rewards
from normfast.train.policy import Policy
from normfast.train.rollouts import Rollouts

_ROWS = 128  # at once in each process; more would only take memory


class Completion(NamedTuple):
    prompt: str
    text: str
    ids: list[int]
    sentences: list[Sentence]
    reward: float  # the weighted sum of its scores. Here and there, NaN means "does not apply"
    scores: dict[str, float]  # under each reward, of its worst sentence
    content_ids: list[int]
    reference_logprobs: list[float]  # of each token
    extras: Mapping[str, str] = {}  # what the rewards gave to `log_extra`, for its last sentence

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
    extras, ends = judges.context.extras.items(), rollouts.sentence_counts.cumsum(0).tolist()
    columns = (
        *(rollouts.prompts, rollouts.completions, rollouts.completion_ids, rollouts.sentences),
        judges.total(scores).tolist(),
        [dict(zip(judges.parts, row, strict=True)) for row in scores.tolist()],
        content_ids,
        [row.tolist() for row in logprobs],
        [{name: str(x[end - 1]) for name, x in extras if len(x) == ends[-1]} for end in ends],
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
        extras = sorted({name for x in self.before + self.after for name in x.extras})
        rows = []
        for pair in zip(self.before, self.after, strict=True):
            row: dict[str, Any] = {"prompt": str(pair[0].prompt)}
            for side, x in zip(("before", "after"), pair, strict=True):
                row |= {
                    side: x.text,
                    f"{side}_reward": None if math.isnan(x.verdict) else x.verdict,
                }
                row |= {f"{side}/{name}": x.extras.get(name) for name in extras}
            rows.append(row)
        return rows

    def _means(self, value: Callable[[Completion], float]) -> dict[str, Any] | None:
        """Over the prompts on which a reward applies to some sample of each model, if any."""
        table = self.table(value)
        if not (table := table[:, np.isfinite(table).any(2).all(0)]).size:
            return None
        before, after = np.nanmean(table, 2, keepdims=True)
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

    def summary(self, source: str = "the prompts given") -> dict[str, Any]:
        """`source` says what the prompts are."""
        if (reward := self._means(lambda x: x.reward)) is None:
            raise ValueError(f"every reward returned None for the completions of {source}")
        verdicts, names = self.table(lambda x: x.verdict), list(self.before[0].scores)
        # Rewards outside [0, 1] are not probabilities, and a threshold on them means nothing.
        probabilities = ((verdicts >= 0) & (verdicts <= 1)).all()
        summary = {
            "source": source,
            "prompts": len(self.prompts),
            "samples_per_prompt": self.samples,
            "non_normative": compare_shares(*verdicts) if probabilities else None,
            "reward": reward,
            "guards": self._guards(),
        }
        if len(names) > 1:
            means = {n: self._means(lambda x, n=n: x.scores[n]) for n in names}  # type: ignore[misc]
            summary["rewards"] = {name: found for name, found in means.items() if found}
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
    processes, seeds = policy.processes, randomness.evaluation_seeds(seed, len(prompts), samples)
    size = processes.size * max(1, (policy.memory.micro_batch_size or _ROWS) // samples)
    done: Completions = []
    for start in range(0, len(prompts), size):
        count = min(size, len(prompts) - start)
        share = [start + i for i in processes.share(count)]
        parts = processes.gather(side([prompts[i] for i in share], seeds[share]))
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
