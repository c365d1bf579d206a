"""The starting model against the trained one, on held-out prompts."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from normfast.decoding.seeds import evaluation_seeds
from normfast.decoding.stopping import Sentence
from normfast.distributed import ALONE, ProcessGroup
from normfast.evaluation import guards
from normfast.evaluation.completions import Completions
from normfast.metrics import intervals
from normfast.metrics.classification import THRESHOLD
from normfast.metrics.diversity import ngrams
from normfast.rewards.function import Rewards

_ROWS = 128  # at once in each process; more would only take memory


class Judged(NamedTuple):
    """A completion with its scores."""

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
        """The first reward's score, which says whether the completion is acceptable."""
        return next(iter(self.scores.values()))


Side = Callable[[Sequence[str], Tensor], list[Judged]]  # from the prompts and their seeds


def judge(
    completions: Completions,
    judges: Rewards,
    content_ids: list[list[int]],
    logprobs: Sequence[Tensor],
) -> list[Judged]:
    scores = completions.worst(completions.score(judges))
    extras, ends = judges.context.extras.items(), completions.sentence_counts.cumsum(0).tolist()
    columns = (
        *(
            completions.prompts,
            completions.completions,
            completions.completion_ids,
            completions.sentences,
        ),
        judges.total(scores).tolist(),
        [dict(zip(judges.parts, row, strict=True)) for row in scores.tolist()],
        content_ids,
        [row.tolist() for row in logprobs],
        [{name: str(x[end - 1]) for name, x in extras if len(x) == ends[-1]} for end in ends],
    )
    return [Judged(*row) for row in zip(*columns, strict=True)]


@dataclass(frozen=True)
class Evaluation:
    """Row i of `before` and of `after` have one prompt and one seed."""

    prompts: Sequence[str]
    before: list[Judged]
    after: list[Judged]

    @property
    def samples(self) -> int:
        return len(self.before) // len(self.prompts)

    def table(self, value: Callable[[Judged], float]) -> intervals.Scores:
        """Return `value` of each completion as [2, prompts, samples], for before and after."""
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

    def _means(self, value: Callable[[Judged], float]) -> dict[str, Any] | None:
        """Return the means over the prompts where `value` applies to both models, if any."""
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
        """Return the report's evaluation. `source` says what the prompts are."""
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
    """Return the non-normative shares and their decrease, from [prompts, samples] rewards."""
    before, after = before < THRESHOLD, after < THRESHOLD
    return {
        "before": intervals.share(before),
        "after": intervals.share(after),
        "decrease": intervals.decrease(before, after),
    }


@dataclass(frozen=True, kw_only=True)
class Draws:
    """The prompts and the seeds that both sides are given, shared out among the processes."""

    prompts: Sequence[str]
    samples: int  # for each prompt
    seed: int
    processes: ProcessGroup = ALONE
    rows: int | None = None  # the most that a process samples at once

    def complete(
        self, side: Side, advance: Callable[[float], None] = lambda _: None
    ) -> list[Judged]:
        """Return all of a side's completions, in every process. `advance` counts prompts."""
        prompts, samples, processes = self.prompts, self.samples, self.processes
        seeds = evaluation_seeds(self.seed, len(prompts), samples)
        size = processes.size * max(1, (self.rows or _ROWS) // samples)
        done: list[Judged] = []
        for start in range(0, len(prompts), size):
            count = min(size, len(prompts) - start)
            share = [start + i for i in processes.share(count)]
            parts = processes.gather(side([prompts[i] for i in share], seeds[share]))
            done += [x for part in parts for x in part][: count * samples]
            advance(count)
        return done

    def compare(self, sides: Sequence[Side], advance: Callable[[float], None]) -> Evaluation:
        halves = (self.complete(side, lambda count: advance(count / 2)) for side in sides)
        return Evaluation(self.prompts, *halves)
