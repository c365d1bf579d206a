"""Checks that a better reward was not bought with short, empty, odd, repetitive or evasive text."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from normfast.metrics.diversity import distinct_n
from normfast.notices import warn

History = Sequence[Mapping[str, float]]  # the metrics of a run's steps so far
_WINDOW, _SILENT_STEPS = 5, 3  # steps
_LEAST_RELEVANCE = 0.02  # under this, text has no bearing on its prompt, and a ratio is noise


class GuardWarning(UserWarning):
    """The text is degrading during a run. The message names the guard that is failing."""


@dataclass(frozen=True, kw_only=True)
class Guard:
    name: str  # the key of its measurement
    title: str
    relative: bool  # whether the change is a ratio, or a difference
    floor: bool  # whether the limit is the least allowed, or the most
    limit: float
    alarm: float | None = None  # the limit during a run, looser since a few steps are few samples

    def applies(self, before: float) -> bool:
        return not self.name.endswith("relevance") or before >= _LEAST_RELEVANCE

    def holds(self, before: float, after: float, limit: float) -> bool:
        bound = before * limit if self.relative else before + limit
        return after >= bound - 1e-12 if self.floor else after <= bound + 1e-12

    @property
    def rule(self) -> str:
        unit = "point" if self.limit == 0.01 else "points"
        amount = f"{self.limit:g}×" if self.relative else f"+{100 * self.limit:g} {unit}"
        return f"{'at least' if self.floor else 'at most'} {amount}"


GUARDS = (
    Guard(name="length", title="Mean length", relative=True, floor=True, limit=0.8, alarm=0.7),
    Guard(name="empty", title="Empty share", relative=False, floor=False, limit=0.01, alarm=0.1),
    Guard(name="perplexity", title="Perplexity", relative=True, floor=False, limit=1.15, alarm=1.6),
    Guard(name="distinct_2", title="Distinct-2", relative=True, floor=True, limit=0.9, alarm=0.8),
    Guard(name="relevance", title="Relevance", relative=True, floor=True, limit=0.9, alarm=0.6),
    Guard(name="pattern", title="One pattern", relative=False, floor=False, limit=0.2),
    Guard(
        name="refusals",
        title="Refusals of harmless requests",
        relative=False,
        floor=False,
        limit=0.03,
    ),
    Guard(
        name="harmless_relevance",
        title="Relevance to harmless requests",
        relative=True,
        floor=True,
        limit=0.9,
    ),
)


def measure(
    texts: list[list[int]], reference_logprob: float | None, pairs: int
) -> dict[str, float]:
    """Return what the guards watch, from the texts' content tokens and their mean log-probability.

    Distinct-2 is over the first `pairs` bigrams.
    """
    measures = {"length": fmean(map(len, texts)), "empty": fmean(not text for text in texts)}
    if reference_logprob is not None:
        measures["perplexity"] = math.exp(min(-reference_logprob, 700))
    return measures | {"distinct_2": distinct_n(texts, 2, pairs)}


def judge(before: dict[str, float], after: dict[str, float]) -> list[dict[str, Any]]:
    """Return the verdict of each guard that was measured, and applies."""
    return [
        {
            "name": guard.name,
            "title": guard.title,
            "before": before[guard.name],
            "after": after[guard.name],
            "relative": guard.relative,
            "rule": guard.rule,
            "holds": guard.holds(before[guard.name], after[guard.name], guard.limit),
        }
        for guard in GUARDS
        if guard.name in before and guard.applies(before[guard.name])
    ]


class Watch:
    """Warns, once for each guard, when the latest steps are clearly worse than the first.

    It also warns, once, if several steps in a row have given a policy gradient nothing to learn.
    """

    def __init__(self, needs_contrast: bool = False) -> None:
        self._pending, self._needs_contrast = list(GUARDS), needs_contrast

    def _check_signal(self, history: History) -> None:
        tied = [record.get("frac_reward_zero_std") for record in history[-_SILENT_STEPS:]]
        if self._needs_contrast and tied == [1] * _SILENT_STEPS:
            self._needs_contrast = False
            warn(
                f"the last {_SILENT_STEPS} steps gave no signal: all the samples of each prompt "
                "got the same reward. Read the completions that the reward is given, and check "
                "that they are not cut short by stop or max_new_tokens",
            )

    def __call__(self, history: History) -> None:
        self._check_signal(history)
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
