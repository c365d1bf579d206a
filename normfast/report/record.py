"""What a report holds, its verdict, and its files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from normfast import storage
from normfast.metrics.classification import THRESHOLD
from normfast.report.spreadsheet import to_csv
from normfast.version import __version__

FORMAT_VERSION = 1
_SHOWN_PAIRS, _SHOWN_CASES = 24, 10

Record = Mapping[str, Any]


def _verdict(evaluation: Record | None) -> dict[str, Any]:
    """Return the verdict.

    A result counts if every guard holds and its gain's 95% interval is above zero.
    """
    if evaluation is None:
        return {"counts": False, "guards_hold": None, "summary": "The model was not evaluated."}
    if shares := evaluation["non_normative"]:
        before, after, gain = (shares[key] for key in ("before", "after", "decrease"))
        change = f"The non-normative share went from {before['value']:.1%} to {after['value']:.1%}"
    else:
        before, after, gain = (evaluation["reward"][key] for key in ("before", "after", "gain"))
        change = f"The mean reward went from {before['value']:.3g} to {after['value']:.3g}"
    failed = [guard["title"].lower() for guard in evaluation["guards"] if not guard["holds"]]
    improved = gain["low"] is not None and gain["low"] > 0
    held_out = evaluation.get("held_out", True)
    if failed:
        summary = f"{change}, but the result does not count. Failed guards: {', '.join(failed)}."
    elif not improved:
        summary = f"{change}, which is no clear improvement. Every guard holds."
    elif shares:
        summary = f"{change}, a decrease of {gain['value']:.0%}. Every guard holds."
    else:
        summary = f"{change}. Every guard holds."
    if second := evaluation.get("second_judge"):
        old, new, fall = (second[key]["value"] for key in ("before", "after", "decrease"))
        summary += f" Under the second judge the share went from {old:.1%} to {new:.1%}"
        summary += f", a decrease of {fall:.0%}." if new < old else "."
    if not held_out:
        summary += f" It does not count as a held-out result: it is on {evaluation['source']}."
    counts = improved and held_out and not failed
    return {"counts": counts, "guards_hold": not failed, "summary": summary}


def _spread(pairs: Sequence[Record], count: int) -> Sequence[Record]:
    """Return evenly spaced pairs, so that none is picked for its looks."""
    return pairs[:: max(1, len(pairs) // count)][:count]


def make_report(
    run: Record, history: Sequence[Record], evaluation: Record | None, pairs: Sequence[Record]
) -> dict[str, Any]:
    scored = [x for x in pairs if None not in (x["before_reward"], x["after_reward"])]
    changed = []
    if evaluation and evaluation["non_normative"]:
        changed = [x for x in scored if x["before_reward"] < THRESHOLD <= x["after_reward"]]
    return {
        "format_version": FORMAT_VERSION,
        "normfast_version": __version__,
        "verdict": _verdict(evaluation),
        "run": run,
        "evaluation": evaluation,
        "samples": _spread(pairs, _SHOWN_PAIRS),
        "worst_samples": sorted(scored, key=lambda x: x["after_reward"])[:_SHOWN_CASES],
        "changed_samples": _spread(changed, _SHOWN_CASES),
        "history": history,
    }


def write_report(folder: Path, report: Record, pairs: Sequence[Record]) -> None:
    from normfast.report.page import render  # matplotlib is slow to import

    storage.write_json(folder / "report.json", report)
    storage.write_text(folder / "report.html", render(report))
    if pairs:
        storage.write_text(folder / "samples.csv", to_csv(pairs))
    else:  # a resumed run must not keep the samples of its earlier self
        (folder / "samples.csv").unlink(missing_ok=True)
