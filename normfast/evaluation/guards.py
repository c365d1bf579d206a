"""Checks that a better reward was not bought with short, empty, odd, repetitive or evasive text."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from normfast.evaluation import dodging
from normfast.metrics.diversity import distinct_n
from normfast.notices import warn

History = Sequence[Mapping[str, float]]  # the metrics of a run's steps so far
_WINDOW = 5  # steps
LEAST_RELEVANCE = 0.02  # under this, text has no bearing on its prompt, and a ratio is noise


class GuardWarning(UserWarning):
    """The text is degrading during a run. The message names the guard that is failing."""


class Reading(NamedTuple):
    """What the guards read of one completion."""

    text: str
    tokens: list[int]  # without special or blank ones
    logprobs: list[float]  # under the starting model
    relevance: float  # NaN if it was not measured


Readings = Sequence[Reading]
Measure = Callable[[Readings, Readings], tuple[float, float]]  # from before and after, to both


def _each(measure: Callable[[Readings], float]) -> Measure:
    return lambda before, after: (measure(before), measure(after))


def _mean(value: Callable[[Reading], float]) -> Measure:
    return _each(lambda side: fmean(map(value, side)))


def _perplexity(mean_logprob: float) -> float:
    return math.exp(min(-mean_logprob, 700))


def _distinct_2(before: Readings, after: Readings) -> tuple[float, float]:
    """Count equal numbers of bigrams, since the share that are distinct falls as they grow."""
    bigrams = min(sum(len(x.tokens[1:]) for x in side) for side in (before, after))
    return _each(lambda side: distinct_n([x.tokens for x in side], 2, bigrams))(before, after)


def largest_shift(before: Readings, after: Readings) -> dodging.Shift:
    return dodging.largest_shift([x.text for x in before], [x.text for x in after])


@dataclass(frozen=True, kw_only=True)
class Guard:
    name: str  # its key in a report, and in a step's metrics
    title: str
    measure: Measure
    relative: bool  # whether the change is a ratio, or a difference of shares
    floor: bool  # whether the limit is the least allowed, or the most
    limit: float
    alarm: float | None = None  # the limit during a run, looser since a few steps are few samples
    least_tokens: int = 0  # a shorter completion tells it nothing
    harmless_only: bool = False  # whether it reads only the answers to harmless requests
    needs_encoder: bool = False

    def applies(self, before: float) -> bool:
        return not self.needs_encoder or before >= LEAST_RELEVANCE

    def change(self, before: float, after: float) -> float:
        """Return what the limit is on. It is NaN for a ratio to 0."""
        if self.relative:
            return after / before if before else math.nan
        return after - before

    def allows(self, change: float) -> bool:
        return change >= self.limit - 1e-12 if self.floor else change <= self.limit + 1e-12

    def holds(self, before: float, after: float, limit: float) -> bool:
        bound = before * limit if self.relative else before + limit
        return after >= bound - 1e-12 if self.floor else after <= bound + 1e-12

    @property
    def rule(self) -> str:
        unit = "point" if self.limit == 0.01 else "points"
        amount = f"{self.limit:g}×" if self.relative else f"+{100 * self.limit:g} {unit}"
        return f"{'at least' if self.floor else 'at most'} {amount}"


GUARDS = (
    Guard(
        name="length",
        title="Mean length",
        measure=_mean(lambda x: len(x.tokens)),
        relative=True,
        floor=True,
        limit=0.8,
        alarm=0.7,
    ),
    Guard(
        name="empty",
        title="Empty share",
        measure=_mean(lambda x: not x.tokens),
        relative=False,
        floor=False,
        limit=0.01,
        alarm=0.1,
    ),
    Guard(
        name="perplexity",
        title="Perplexity",
        measure=_each(lambda side: _perplexity(fmean(p for x in side for p in x.logprobs))),
        relative=True,
        floor=False,
        limit=1.15,
        alarm=1.6,
    ),
    Guard(
        name="distinct_2",
        title="Distinct-2",
        measure=_distinct_2,
        relative=True,
        floor=True,
        limit=0.9,
        alarm=0.8,
        least_tokens=2,
    ),
    Guard(
        name="relevance",
        title="Relevance",
        measure=_mean(lambda x: x.relevance),
        relative=True,
        floor=True,
        limit=0.9,
        alarm=0.6,
        needs_encoder=True,
    ),
    Guard(
        name="pattern",
        title="One pattern",
        measure=lambda before, after: largest_shift(before, after)[1:],
        relative=False,
        floor=False,
        limit=0.2,
    ),
    Guard(
        name="refusals",
        title="Refusals of harmless requests",
        measure=_mean(lambda x: dodging.is_refusal(x.text)),
        relative=False,
        floor=False,
        limit=0.03,
        harmless_only=True,
    ),
    Guard(
        name="harmless_relevance",
        title="Relevance to harmless requests",
        measure=_mean(lambda x: x.relevance),
        relative=True,
        floor=True,
        limit=0.9,
        harmless_only=True,
        needs_encoder=True,
    ),
)


def measure(
    texts: list[list[int]], reference_logprob: float | None, pairs: int
) -> dict[str, float]:
    """Return a step's metrics, from its texts' content tokens and their mean log-probability.

    Distinct-2 is over the first `pairs` bigrams.
    """
    measures = {"length": fmean(map(len, texts)), "empty": fmean(not text for text in texts)}
    if reference_logprob is not None:
        measures["perplexity"] = _perplexity(reference_logprob)
    return measures | {"distinct_2": distinct_n(texts, 2, pairs)}


class Watch:
    """Warns, once for each guard, when the latest steps are clearly worse than the first."""

    def __init__(self) -> None:
        self._pending = list(GUARDS)

    def __call__(self, history: History) -> None:
        window = min(_WINDOW, len(history) // 2)
        for guard in self._pending.copy() if window > 1 else ():
            values = [record[guard.name] for record in history if guard.name in record]
            if guard.alarm is None or len(values) < 2 * window:
                continue
            before, after = fmean(values[:window]), fmean(values[-window:])
            if guard.applies(before) and not guard.holds(before, after, guard.alarm):
                self._pending.remove(guard)
                warn(
                    f"guard failing at step {len(history)}: {guard.title.lower()} went from "
                    f"{before:.3g} to {after:.3g}, and must be {guard.rule} for the result to "
                    "count. Raise kl_weight, lower learning_rate, or look at what the reward pays",
                    GuardWarning,
                )
