"""A benchmark's files: its record, table and page."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from normfast import storage
from normfast.report.spreadsheet import to_csv

FORMAT_VERSION = 1

Record = Mapping[str, Any]


def _share_of_limit(result: Record, row: Record) -> float | None:
    """Return the machine's least time over this entry's time."""
    share = result.get("share_of_limit")
    return share / row["ratio"]["value"] if share and row["ratio"] and not row["is_limit"] else None


def formatted(result: Record) -> list[dict[str, str]]:
    """Return one workload's table, for people to read."""

    def cells(row: Record) -> list[str]:
        if row["seconds"] is None:
            return [row["entry"], "", row["fault"] or "not timed", ""]
        ratio = "{value:.2f}× ({low:.2f} to {high:.2f})".format_map(row["ratio"])
        share = _share_of_limit(result, row)
        milliseconds = f"{1e3 * row['seconds']['value']:,.3f}"
        return [row["entry"], milliseconds, ratio, "" if share is None else f"{share:.0%}"]

    titles = [result["workload"], "ms", "Over normfast's", "Of the limit"]
    return [dict(zip(titles, cells(row), strict=True)) for row in result["entries"]]


def _plot(result: Record) -> str:
    from normfast.report.page import as_image, new_axes  # matplotlib is slow to import

    axes = new_axes(height=0.7 + 0.3 * len(result["entries"]))
    for row in (row for row in result["entries"] if row["seconds"]):
        middle, low, high = (1e3 * row["seconds"][key] for key in ("value", "low", "high"))
        ours = row["entry"].startswith("normfast")
        color = "#1f5fa8" if ours else "#d9dde3" if row["is_limit"] else "#9db7d5"
        axes.barh(row["entry"], middle, xerr=[[middle - low], [high - middle]], color=color)
    axes.set_xlabel("ms")
    axes.invert_yaxis()
    return as_image(axes)


def write_bench(folder: Path, record: Record) -> None:
    from normfast.report.page import fill

    flat = [
        {"workload": result["workload"], "entry": row["entry"], "fault": row["fault"]}
        | {
            f"{figure}_{key}": row[figure] and row[figure][key]
            for figure in ("seconds", "ratio")
            for key in ("value", "low", "high")
        }
        | {"share_of_limit": _share_of_limit(result, row)}
        for result in record["results"]
        for row in result["entries"]
    ]
    parts = [(formatted(result), _plot(result)) for result in record["results"]]
    storage.write_json(folder / "bench.json", record)
    storage.write_text(folder / "table.csv", to_csv(flat))
    storage.write_text(folder / "report.html", fill("bench.html.jinja", **record, parts=parts))
