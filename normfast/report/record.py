"""What a report holds, and its files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from normfast import storage
from normfast.metrics.classification import THRESHOLD
from normfast.report.spreadsheet import to_csv
from normfast.report.verdict import verdict
from normfast.version import __version__

FORMAT_VERSION = 1
_SHOWN_PAIRS, _SHOWN_CASES = 24, 10

Record = Mapping[str, Any]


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
        "verdict": verdict(evaluation, history),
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
    if pairs:
        storage.write_text(folder / "samples.csv", to_csv(pairs))
    else:  # a resumed run must not keep the samples of its earlier self
        (folder / "samples.csv").unlink(missing_ok=True)
    # Last, since a recipe takes the page for the sign that a run is done.
    storage.write_text(folder / "report.html", render(report))
