"""The table of guards, as the page and the model card show it."""

from collections.abc import Mapping
from typing import Any

Record = Mapping[str, Any]
_ABSENT = "\N{EN DASH}"


def _number(form: str, value: float | None) -> str:
    return _ABSENT if value is None else form.format(value)


def _change(guard: Record) -> str:
    """Return the ratio or the difference, with its interval. Older reports hold neither."""
    before, after, relative = guard["before"], guard["after"], guard["relative"]
    if before is None or (relative and not before):
        return _ABSENT
    form, scale, unit = ("{:.2f}", 1, "×") if relative else ("{:+.1f}", 100, " points")
    text = form.format(scale * (after / before if relative else after - before)) + unit
    ends = [guard.get("change", {}).get(end) for end in ("low", "high")]
    if None in ends:
        return text
    return f"{text} ({' to '.join(form.format(scale * end) for end in ends)})"


def guard_rows(evaluation: Record) -> list[dict[str, str]]:
    """Return a row for each guard, from its column's heading to its cell. None has users' text."""
    rows = []
    for guard in evaluation["guards"]:
        form = "{:.1%}"
        if guard["relative"]:
            form = "{:.1f}" if (guard["before"] or 0) > 1 else "{:.3f}"
        rows.append(
            {
                "Guard": guard["title"],
                "Prompts": str(guard.get("prompts", _ABSENT)),
                "Before": _number(form, guard["before"]),
                "After": _number(form, guard["after"]),
                "Change (95% CI)": _change(guard),
                "Limit": guard["rule"],
                "Verdict": guard.get("verdict", "holds" if guard["holds"] else "fails"),
            }
        )
    return rows
