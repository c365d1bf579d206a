"""95% confidence intervals that resample whole prompts, since a prompt's samples are alike.

Every array is [prompts, samples].
"""

from collections.abc import Callable, Sequence
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray
from scipy import stats

Scores = NDArray[Any]

ENOUGH_PROMPTS = 20  # with fewer, resampling them says little, and a report draws no conclusion
_GROUPS = 20  # that the jackknife leaves out in turn


class Estimate(TypedDict):
    """Each is None where the data do not define it."""

    value: float | None
    low: float | None
    high: float | None


UNDEFINED: Estimate = {"value": None, "low": None, "high": None}


def _estimate(values: Sequence[float]) -> Estimate:
    value, low, high = (float(x) if np.isfinite(x) else None for x in values)
    return {"value": value, "low": low, "high": high}


def _bootstrap(statistic: Callable[..., Any], *scores: Scores) -> Estimate:
    """Return percentile intervals for a function of the arrays' means."""
    by_prompt = [array.mean(1) for array in scores]

    def of_means(*resampled: Scores, axis: int = -1) -> Any:
        return statistic(*(array.mean(axis) for array in resampled))

    with np.errstate(all="ignore"):
        values = [of_means(*by_prompt), np.nan, np.nan]
        if len(by_prompt[0]) > 1:
            picks = np.random.default_rng(0).integers(
                len(by_prompt[0]), size=(2000, len(by_prompt[0]))
            )
            draws = of_means(*(array[picks] for array in by_prompt))
            if np.isnan(draws).mean() < 0.025:  # a few are 0 / 0 where flagged prompts are rare
                values[1:] = np.nanquantile(draws, [0.025, 0.975], method="nearest")
    return _estimate(values)


def jackknife(statistic: Callable[[Sequence[int]], float], prompts: int) -> Estimate:
    """Return a function of the prompts' indices, with an interval from leaving out groups of them.

    It also serves a measure of diversity, which the repeats in a bootstrap's draws would lower.
    """
    values = [statistic(range(prompts)), np.nan, np.nan]
    if (count := min(prompts, _GROUPS)) > 1:
        groups = np.random.default_rng(0).permutation(prompts) % count
        rest = [statistic(np.flatnonzero(groups != x).tolist()) for x in range(count)]
        with np.errstate(all="ignore"):
            margin = stats.t.ppf(0.975, count - 1) * np.sqrt((count - 1) * np.var(rest))
        values[1:] = values[0] - margin, values[0] + margin
    return _estimate(values)


def mean(scores: Scores) -> Estimate:
    return _bootstrap(lambda x: x, scores)


def share(flags: Scores) -> Estimate:
    """Return the share of true flags.

    Its interval is never narrower than Wilson's, since a bootstrap of all zeros would claim
    certainty.
    """
    estimate = mean(flags)
    if estimate["low"] is not None and estimate["high"] is not None:
        wilson = stats.binomtest(int(flags.sum()), flags.size).proportion_ci(method="wilson")
        estimate["low"] = min(estimate["low"], float(wilson.low))
        estimate["high"] = max(estimate["high"], float(wilson.high))
    return estimate


def decrease(before: Scores, after: Scores) -> Estimate:
    """Return the relative decrease (before - after) / before, on the same prompts."""
    return _bootstrap(lambda p, q: (p - q) / p, before, after)


def pooled_perplexity(logprobs: Sequence[Sequence[float]]) -> Estimate:
    """Return the perplexity of all the texts' tokens, with an interval over whole texts."""
    totals, counts = np.array([[sum(text), len(text)] for text in logprobs]).T[..., None]
    return _bootstrap(lambda total, count: np.exp(-total / count), totals, counts)


def proportion(flags: Scores) -> Estimate:
    """Return Wilson's interval, for [N] flags that are independent."""
    if not flags.size:
        return UNDEFINED.copy()
    low, high = stats.binomtest(int(flags.sum()), flags.size).proportion_ci(method="wilson")
    return {"value": float(flags.mean()), "low": float(low), "high": float(high)}
