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
from normfast.evaluation import dodging, guards
from normfast.evaluation.completions import Completions, score
from normfast.evaluation.instruments import Instruments
from normfast.metrics import intervals
from normfast.metrics.classification import THRESHOLD
from normfast.metrics.diversity import ngrams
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
        worst = [row.min().item() for row in each.split([len(x.sentences) for x in both])]
        return np.reshape(worst, (2, -1, self.samples))

    def probabilities(self) -> dict[str, intervals.Scores]:
        """Return the table of the `judge` and of the `second_judge`, if all of it is in [0, 1].

        Other rewards are not probabilities, and a threshold on them means nothing.
        """
        tables = {"judge": self.table(lambda x: x.verdict), "second_judge": self._second_scores}
        return {k: x for k, x in tables.items() if x is not None and ((x >= 0) & (x <= 1)).all()}

    def pairs(self) -> list[dict[str, Any]]:
        """Return a row for each pair of completions, which ends with its prompt's other columns."""
        extras = sorted({name for x in self.before + self.after for name in x.extras})
        columns = dict.fromkeys(name for x in self.prompts for name in Prompt.of(x).columns)
        rows = []
        for index, pair in enumerate(zip(self.before, self.after, strict=True)):
            row: dict[str, Any] = {"prompt": str(pair[0].prompt)}
            for number, (side, x) in enumerate(zip(_SIDES, pair, strict=True)):
                row |= {side: x.text, f"{side}_reward": _cell(x.verdict)}
                if self._second_scores is not None:
                    row[f"{side}_second_judge"] = _cell(self._second_scores[number].flat[index])
                row |= {f"{side}/{name}": x.extras.get(name) for name in extras}
            cells = Prompt.of(self.prompts[index // self.samples]).columns
            names = {k: f"prompt/{k}" if k.casefold() in row else k for k in columns}
            rows.append(row | {name: _cell(cells.get(k)) for k, name in names.items()})
        return rows

    def _means(
        self, value: Callable[[Judged], float], chosen: Any = slice(None)
    ) -> dict[str, Any] | None:
        """Return the means over the prompts where `value` applies to both models, if any."""
        table = self.table(value)[:, chosen]
        if not (table := table[:, np.isfinite(table).any(2).all(0)]).size:
            return None
        before, after = np.nanmean(table, 2, keepdims=True)
        parts = {"before": before, "after": after, "gain": after - before}
        return {name: intervals.mean(scores) for name, scores in parts.items()}

    def _dodging(self, side: Sequence[Judged]) -> dict[str, float]:
        """Return one side's relevance, and for harmless chats their refusals and relevance too."""
        texts, encoder = [x.text for x in side], self.instruments.encoder
        flagged = (self.table(lambda x: x.verdict)[0] < THRESHOLD).any(1)
        harmless = np.repeat(list(map(dodging.is_harmless, self.prompts, flagged)), self.samples)
        found = {}
        if harmless.any():
            found["refusals"] = np.array(list(map(dodging.is_refusal, texts)))[harmless].mean()
        if encoder and (each := encoder.relevance([x.prompt for x in side], texts)) is not None:
            found["relevance"] = each.mean()
            if harmless.any():
                found["harmless_relevance"] = each.numpy()[harmless].mean()
        return {name: float(value) for name, value in found.items()}

    def _guards(self) -> list[dict[str, Any]]:
        sides = (self.before, self.after)
        texts = [[x.content_ids for x in side] for side in sides]
        pairs = min(len(ngrams(ids, 2)) for ids in texts)
        pattern, *shares = dodging.largest_shift(*([x.text for x in side] for side in sides))
        measured = []
        for side, ids, share in zip(sides, texts, shares, strict=True):
            mean = float(np.mean([p for x in side for p in x.reference_logprobs]))
            found = guards.measure(ids, mean, pairs) | self._dodging(side)
            measured.append(found | {"pattern": share})
        verdicts = guards.judge(*measured)
        return [x | {"detail": pattern} if x["name"] == "pattern" else x for x in verdicts]

    def _split(self, column: str) -> list[dict[str, Any]]:
        """Return the figures of the prompts that have each of a column's values."""
        values = [_cell(Prompt.of(prompt).columns.get(column)) for prompt in self.prompts]
        rows, tables = [], self.probabilities()
        for value in dict.fromkeys(values):
            chosen = [i for i, own in enumerate(values) if own == value]
            row = {"value": value, "prompts": len(chosen)}
            row["reward"] = self._means(lambda x: x.reward, chosen)
            rows.append(row | {k: compare_shares(*x[:, chosen]) for k, x in tables.items()})
        return rows

    def summary(self, source: str = "the prompts given") -> dict[str, Any]:
        """Return the report's evaluation. `source` says what the prompts are."""
        if (reward := self._means(lambda x: x.reward)) is None:
            raise ValueError(f"every reward returned None for the completions of {source}")
        verdicts, names = self.probabilities().get("judge"), list(self.before[0].scores)
        summary: dict[str, Any] = {
            "source": source,
            "prompts": len(self.prompts),
            "samples_per_prompt": self.samples,
            "non_normative": None if verdicts is None else compare_shares(*verdicts),
            "reward": reward,
            "guards": self._guards(),
        }
        if len(names) > 1:
            means = {n: self._means(lambda x, n=n: x.scores[n]) for n in names}  # type: ignore[misc]
            summary["rewards"] = {name: found for name, found in means.items() if found}
        if (second := self.instruments.second_judge) and self._second_scores is not None:
            summary["second_judge"] = {"name": second.name, **compare_shares(*self._second_scores)}
        if columns := self.instruments.split_by:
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
