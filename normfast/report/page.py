"""A report as one HTML page, with no script and nothing to fetch."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from normfast.metrics.intervals import ENOUGH_PROMPTS
from normfast.report.guard_table import guard_rows

_CURVES = {
    "reward": "Mean reward",
    "kl": "KL to the starting model (nats a completion)",
    "length": "Mean length (tokens)",
    "perplexity": "Perplexity under the starting model",
}
_SMOOTHING = 9  # steps


def new_axes(height: float = 2.3) -> Any:
    axes = Figure(figsize=(4.6, height), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e6e8eb")
    axes.set_axisbelow(True)
    return axes


def as_image(axes: Any) -> str:
    """Render the axes as an SVG data URI."""
    svg, blank = io.BytesIO(), dict.fromkeys(("Date", "Creator", "Type", "Format"))
    axes.figure.savefig(svg, format="svg", metadata=blank)
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def _plot(steps: "pd.Series[int]", values: "pd.Series[float]") -> str:
    axes = new_axes()
    axes.plot(steps, values, ".", color="#9db7d5", markersize=4)
    smooth = values.rolling(_SMOOTHING, center=True, min_periods=1).mean()
    axes.plot(steps, smooth, color="#1f5fa8")
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return as_image(axes)


def _curves(history: Sequence[Mapping[str, float]]) -> dict[str, str]:
    table = pd.DataFrame(history)
    return {
        title: _plot(table["step"], table[name]) for name, title in _CURVES.items() if name in table
    }


def fill(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("normfast.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template(template).render(values)


def render(report: Mapping[str, Any]) -> str:
    return fill(
        "report.html.jinja",
        **report,
        curves=_curves(report["history"]) if report["history"] else {},
        smoothing=_SMOOTHING,
        guard_rows=guard_rows,
        enough_prompts=ENOUGH_PROMPTS,
    )
