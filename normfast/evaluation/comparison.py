"""The starting model against the trained one, on held-out prompts."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from normfast.data.prompts import Prompt
from normfast.decoding.seeds import evaluation_seeds
from normfast.decoding.stopping import Sentence
from normfast.distributed import ALONE, ProcessGroup
from normfast.evaluation import dodging, guard_verdicts
from normfast.evaluation.completions import Completions, score
from normfast.evaluation.guard_verdicts import PromptReadings
from normfast.evaluation.guards import Reading
from normfast.evaluation.instruments import Instruments
from normfast.metrics import intervals
from normfast.metrics.classification import THRESHOLD
from normfast.rewards.function import Rewards

_ROWS = 128  # at once in each process; more would only take memory
_NONE = Instruments()
_SIDES = ("before", "after")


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
    instruments: Instruments = _NONE

    @property
    def samples(self) -> int:
        return len(self.before) // len(self.prompts)

    def table(self, value: Callable[[Judged], float]) -> intervals.Scores:
        """Return `value` of each completion as [2, prompts, samples], for before and after."""
        values = [list(map(value, side)) for side in (self.before, self.after)]
        return np.reshape(values, (2, -1, self.samples))

    @cached_property
    def _second_scores(self) -> intervals.Scores | None:
        """The second judge's score of each completion's worst sentence, as a table."""
        if (second := self.instruments.second_judge) is None:
            return None
        both = self.before + self.after
        each = score(second, ((x.prompt, x.sentences, x.ids) for x in both))
        rows = each.split([len(x.sentences) for x in both])
        worst = [np.fmin.reduce(row.flatten().numpy()) for row in rows]  # which skips a NaN
        return np.reshape(worst, (2, -1, self.samples))

    def scores(self, name: str) -> intervals.Scores:
        """Return the table of one of the rewards."""
        return self.table(lambda x: x.scores[name])

    def probabilities(self) -> dict[str, intervals.Scores]:
        """Return the tables of the `judge` and of the `second_judge`, if they are probabilities."""
        tables = {"judge": self.table(lambda x: x.verdict), "second_judge": self._second_scores}
        return {k: x for k, x in tables.items() if x is not None and _are_probabilities(x)}

    def pairs(self) -> list[dict[str, Any]]:
        """Return a row for each pair of completions, which ends with its prompt's other columns."""
        extras = sorted({name for x in self.before + self.after for name in x.extras})
        columns = dict.fromkeys(name for x in self.prompts for name in Prompt.of(x).columns)
        rows = []
        for index, pair in enumerate(zip(self.before, self.after, strict=True)):
            row: dict[str, Any] = {"prompt": str(pair[0].prompt)}
            for number, (side, x) in enumerate(zip(_SIDES, pair, strict=True)):
                row |= {side: x.text, f"{side}_reward": _cell(x.verdict)}
                if len(x.scores) > 1:
                    row |= {f"{side}_reward/{k}": _cell(own) for k, own in x.scores.items()}
                if self._second_scores is not None:
                    row[f"{side}_second_judge"] = _cell(self._second_scores[number].flat[index])
                row |= {f"{side}/{name}": x.extras.get(name) for name in extras}
            cells = Prompt.of(self.prompts[index // self.samples]).columns
            taken = set(map(str.casefold, row))
            names = {k: f"prompt/{k}" if k.casefold() in taken else k for k in columns}
            rows.append(row | {name: _cell(cells.get(k)) for k, name in names.items()})
        return rows

    def _readings(self, side: Sequence[Judged]) -> list[Reading]:
        texts, encoder = [x.text for x in side], self.instruments.encoder
        found = encoder.relevance([x.prompt for x in side], texts) if encoder else None
        relevance = [math.nan] * len(side) if found is None else found.tolist()
        return [
            Reading(text, x.content_ids, x.reference_logprobs, own)
            for text, x, own in zip(texts, side, relevance, strict=True)
        ]

    def readings(self) -> list[PromptReadings]:
        """Return what the guards read of each prompt's completions."""
        before, after, size = self._readings(self.before), self._readings(self.after), self.samples
        flagged = (self.table(lambda x: x.verdict)[0] < THRESHOLD).any(1)
        return [
            PromptReadings(
                before[i * size : (i + 1) * size],
                after[i * size : (i + 1) * size],
                is_chat=bool(Prompt.of(prompt).messages),
                is_harmless=dodging.is_harmless(prompt, flagged[i]),
            )
            for i, prompt in enumerate(self.prompts)
        ]

    def mean_reward(self, source: str) -> dict[str, Any]:
        """Return the means of the rewards' weighted sum. `source` says what the prompts are."""
        if (means := _means(self.table(lambda x: x.reward))) is None:
            raise ValueError(f"every reward returned None for the completions of {source}")
        return means

    def _split(self, column: str) -> list[dict[str, Any]]:
        """Return the figures of the prompts that have each of a column's values."""
        values = [_cell(Prompt.of(prompt).columns.get(column)) for prompt in self.prompts]
        rows, tables, rewards = [], self.probabilities(), self.table(lambda x: x.reward)
        for value in dict.fromkeys(values):
            chosen = [i for i, own in enumerate(values) if own == value]
            row = {"value": value, "prompts": len(chosen)}
            row["reward"] = _means(rewards[:, chosen])
            rows.append(row | {k: compare_shares(*x[:, chosen]) for k, x in tables.items()})
        return rows

    def summary(self, source: str = "the prompts given") -> dict[str, Any]:
        """Return the report's evaluation. `source` says what the prompts are."""
        instruments, names = self.instruments, list(self.before[0].scores)
        summary: dict[str, Any] = {
            "source": source,
            "prompts": len(self.prompts),
            "samples_per_prompt": self.samples,
            "judge": names[0],
            "non_normative": _shares(self.scores(names[0])),
            "reward": self.mean_reward(source),
            **guard_verdicts.verdicts(
                self.readings(), instruments.encoder is not None, instruments.wants_encoder
            ),
        }
        if len(names) > 1:
            summary["rewards"] = {
                name: means | {"non_normative": _shares(table)}
                for name in names
                if (means := _means(table := self.scores(name)))
            }
        if (second := instruments.second_judge) and (scores := self._second_scores) is not None:
            shares = _shares(scores) or {
                x: intervals.UNDEFINED.copy() for x in (*_SIDES, "decrease")
            }
            summary["second_judge"] = {"name": second.name, **shares, "reward": _means(scores)}
        if columns := instruments.split_by:
            summary["splits"] = {column: self._split(column) for column in columns}
        return summary


def _cell(value: Any) -> Any:
    """Return a value as both JSON and a spreadsheet can hold it."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
    return str(value)


def _means(table: intervals.Scores) -> dict[str, Any] | None:
    """Return a table's means over the prompts where it has a number for both models, if any."""
    if not (table := table[:, np.isfinite(table).any(2).all(0)]).size:
        return None
    before, after = np.nanmean(table, 2, keepdims=True)
    parts = {"before": before, "after": after, "gain": after - before}
    return {name: intervals.mean(scores) for name, scores in parts.items()} | {
        "prompts": len(before)
    }


def _are_probabilities(table: intervals.Scores) -> bool:
    """Whether all of it is in [0, 1]. A threshold on any other reward means nothing."""
    return bool(((table >= 0) & (table <= 1)).all())


def _shares(table: intervals.Scores) -> dict[str, Any] | None:
    return compare_shares(*table) if _are_probabilities(table) else None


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

    def compare(
        self,
        sides: Sequence[Side],
        advance: Callable[[float], None],
        instruments: Instruments = _NONE,
    ) -> Evaluation:
        before, after = (self.complete(side, lambda count: advance(count / 2)) for side in sides)
        return Evaluation(self.prompts, before, after, instruments)
