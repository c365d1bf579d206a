"""Each guard's verdict on an evaluation, with the count and the interval that it rests on.

With enough prompts the measured change decides, and its interval is reported beside it. The
interval cannot decide, since it takes some 400 completions with no empty one to rule out a rise of
one point. With too few prompts a guard never holds, and fails only if its whole interval does.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from normfast.evaluation.guards import (
    GUARDS,
    LEAST_RELEVANCE,
    Guard,
    Reading,
    Readings,
    largest_shift,
)
from normfast.metrics import intervals

_VERDICTS = {True: "holds", False: "fails", None: "too few to tell"}
_Z_SQUARED = 1.96**2


class PromptReadings(NamedTuple):
    """One prompt's completions from both models."""

    before: Readings
    after: Readings
    is_chat: bool
    is_harmless: bool


Prompts = Sequence[PromptReadings]


def _sides(prompts: Prompts) -> tuple[list[Reading], list[Reading]]:
    return [x for p in prompts for x in p.before], [x for p in prompts for x in p.after]


def _read_by(guard: Guard, prompts: Prompts) -> Prompts:
    return [
        x
        for x in prompts
        if (x.is_harmless or not guard.harmless_only)
        and not (guard.needs_encoder and math.isnan(x.before[0].relevance))
    ]


def within_limits(prompts: Prompts) -> bool:
    """Whether no guard that can be measured is past its limit, however few the prompts are."""
    measured = [(x, x.measure(*_sides(own))) for x in GUARDS if (own := _read_by(x, prompts))]
    return all(x.holds(old, new, x.limit) for x, (old, new) in measured if x.applies(old))


def _change(guard: Guard, prompts: Prompts) -> intervals.Estimate:
    def of(chosen: Sequence[int]) -> float:
        return guard.change(*guard.measure(*_sides([prompts[i] for i in chosen])))

    change = intervals.jackknife(of, len(prompts))
    value, low, high = change["value"], change["low"], change["high"]
    if guard.relative or value is None or low is None or high is None:
        return change
    # Equal shares in every prompt would claim certainty. This is Wilson's bound on an unseen share.
    unseen = _Z_SQUARED / (sum(len(x.after) for x in prompts) + _Z_SQUARED)
    low, high = min(low, value - unseen), max(high, value + unseen)
    return {"value": value, "low": max(low, -1), "high": min(high, 1)}


def _verdict(guard: Guard, prompts: Prompts) -> dict[str, Any]:
    """Return a guard's record in the report, from the prompts that it reads."""
    count = sum(
        all(any(len(x.tokens) >= guard.least_tokens for x in side) for side in (p.before, p.after))
        for p in prompts
    )
    before = after = holds = None
    change = intervals.UNDEFINED.copy()
    allowed = []  # of the interval's two ends
    if prompts:
        (before, after), change = guard.measure(*_sides(prompts)), _change(guard, prompts)
        allowed = [guard.allows(x) for x in (change["low"], change["high"]) if x is not None]
        if count >= intervals.ENOUGH_PROMPTS:
            holds = guard.holds(before, after, guard.limit)
        elif count > 1 and allowed == [False, False] and guard.applies(before):
            holds = False
    record = {
        "name": guard.name,
        "title": guard.title,
        "prompts": count,
        "before": before,
        "after": after,
        "change": change,
        "relative": guard.relative,
        "rule": guard.rule,
        "holds": holds,
        "verdict": _VERDICTS[holds],
        "interval_within_limit": allowed == [True, True],
    }
    if guard.name == "pattern":
        record["detail"] = largest_shift(*_sides(prompts)).pattern
    return record


def verdicts(prompts: Prompts, has_encoder: bool, wants_encoder: bool) -> dict[str, Any]:
    """Return the report's `guards`, and the `skipped_guards` on which the result does not depend.

    Every guard for this kind of prompts is in one of the two.
    """
    judged, skipped = [], []
    for guard in GUARDS:
        if guard.harmless_only and not any(x.is_chat for x in prompts):
            continue
        record, reason = _verdict(guard, _read_by(guard, prompts)), None
        if guard.needs_encoder and not has_encoder:
            record |= {"verdict": "not measured", "detail": "the encoder could not be downloaded"}
            reason = None if wants_encoder else "no relevance_encoder was set"
        elif record["holds"] is not None and not guard.applies(record["before"]):
            reason = f"the starting model's is under {LEAST_RELEVANCE}"
        if reason:
            skipped.append({"name": guard.name, "title": guard.title, "reason": reason})
        else:
            judged.append(record)
    return {"guards": judged, "skipped_guards": skipped}
