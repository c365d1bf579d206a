"""A report's verdict: whether the result counts, and a few sentences that say why."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from normfast.metrics.intervals import ENOUGH_PROMPTS

Record = Mapping[str, Any]


def _quoted(name: str) -> str:
    """Return a reward's name as a Markdown code span that nothing in it can close."""
    return "`" + re.sub(r"[`|\x00-\x1f]", " ", name) + "`"


def _prompts(count: int) -> str:
    return "1 prompt" if count == 1 else f"{count} prompts"


def _went(estimates: Record, form: str) -> str:
    before, after = (format(estimates[side]["value"], form) for side in ("before", "after"))
    return f"went from {before} to {after}"


def _titles(guards: Sequence[Record]) -> str:
    return ", ".join(guard["title"].lower() for guard in guards)


def _under(judge: str, shares: Record | None, means: Record | None) -> str:
    """Return a sentence on a judge's shares, or on its means if it gives no probabilities."""
    if shares and shares["after"]["value"] is not None:
        fall = shares["decrease"]["value"] or 0
        ending = f", a decrease of {fall:.0%}" if fall > 0 else ""
        return f"Under {judge} the share {_went(shares, '.1%')}{ending}."
    if means:
        return f"Under {judge} the mean score {_went(means, '.3g')}."
    return f"No completion was scored by {judge}."


def _other_judges(evaluation: Record) -> Iterator[str]:
    for name, found in evaluation.get("rewards", {}).items():
        if name != evaluation["judge"] or not evaluation["non_normative"]:
            yield _under(_quoted(name), found["non_normative"], found)
    if second := evaluation.get("second_judge"):
        yield _under("the second judge", second, second["reward"])


def _on_guards(guards: Sequence[Record], skipped: Sequence[Record]) -> Iterator[str]:
    def having(verdict: str) -> list[Record]:
        return [guard for guard in guards if guard["verdict"] == verdict]

    if failed := having("fails"):
        yield f"Failed guards: {_titles(failed)}."
    undecided = having("too few to tell")
    for count in sorted({guard["prompts"] for guard in undecided}, reverse=True):
        titles = _titles([guard for guard in undecided if guard["prompts"] == count])
        yield f"Guards that rest on {_prompts(count)}, too few to tell: {titles}."
    if undecided:
        yield f"A guard needs {ENOUGH_PROMPTS} prompts."
    if any(guard["name"] == "refusals" for guard in undecided):
        yield "A column named harmless can mark the chats that should be answered."
    if len(having("holds")) == len(guards):
        yield (
            f"The {len(guards)} guards that were measured hold."
            if skipped
            else "Every guard holds."
        )
        if near := [guard for guard in guards if not guard["interval_within_limit"]]:
            yield f"The 95% interval is not wholly within the limit for: {_titles(near)}."
    if unmeasured := [*having("not measured"), *skipped]:
        yield f"Not measured: {_titles(unmeasured)}."


def _on_evaluation(evaluation: Record) -> tuple[bool, bool | None, list[str]]:
    """Return whether the result counts, whether the guards hold, and the sentences."""
    if shares := evaluation["non_normative"]:
        gain, scored = shares["decrease"], evaluation["prompts"]
        opening = f"Under {_quoted(evaluation['judge'])} the" if "rewards" in evaluation else "The"
        change = f"{opening} non-normative share {_went(shares, '.1%')}"
    else:
        gain, scored = evaluation["reward"]["gain"], evaluation["reward"]["prompts"]
        change = f"The mean reward {_went(evaluation['reward'], '.3g')}"
    outcomes = {guard["holds"] for guard in evaluation["guards"]}
    guards_hold = False if False in outcomes else None if None in outcomes else True
    improved = gain["low"] is not None and gain["low"] > 0
    if guards_hold is False or (improved and not guards_hold):
        change += ", but the result does not count"
    elif not improved:
        change += ", which is no clear improvement"
    elif scored < ENOUGH_PROMPTS:
        change += f", but on {_prompts(scored)} with a reward, which is too few to tell"
    elif shares:
        change += f", a decrease of {gain['value']:.0%}"
    sentences = [f"{change}.", *_other_judges(evaluation)]
    sentences += _on_guards(evaluation["guards"], evaluation["skipped_guards"])

    held_out, trained_on = evaluation.get("held_out", True), evaluation.get("also_in_training", 0)
    if not held_out:
        sentences += [f"It does not count as a held-out result: it is on {evaluation['source']}."]
    elif trained_on:
        held_out = evaluation["prompts"] - trained_on >= ENOUGH_PROMPTS
        effect = "which flatters the result" if held_out else "so it is no held-out result"
        sentences += [f"The model was also trained on {trained_on} of the prompts, {effect}."]
    counts = improved and scored >= ENOUGH_PROMPTS and held_out and bool(guards_hold)
    return counts, guards_hold, sentences


def verdict(evaluation: Record | None, history: Sequence[Record]) -> dict[str, Any]:
    """Return the verdict. `guards_hold` is None if no guard fails, but not all are known to hold.

    A result counts if every guard holds, and its gain's 95% interval is above zero on enough
    held-out prompts.
    """
    counts, guards_hold, sentences = (
        (False, None, ["The model was not evaluated."])
        if evaluation is None
        else _on_evaluation(evaluation)
    )
    if history and all(record.get("gradient_norm") == 0 for record in history):
        sentences.insert(0, "No weight moved, since the gradient was 0 at every step.")
    return {"counts": counts, "guards_hold": guards_hold, "summary": " ".join(sentences)}
