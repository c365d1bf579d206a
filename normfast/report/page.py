"""The report as one HTML page, with no script and nothing to fetch."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_CURVES = {
    "reward": "Mean reward",
    "kl": "KL to the starting model (nats a completion)",
    "length": "Mean length (tokens)",
    "perplexity": "Perplexity under the starting model",
}
_SMOOTHING = 9  # steps


def _plot(steps: "pd.Series[int]", values: "pd.Series[float]") -> str:
    """The curve as an SVG data URI."""
    figure = Figure(figsize=(4.6, 2.3), layout="constrained")
    axes = figure.subplots()
    axes.plot(steps, values, ".", color="#9db7d5", markersize=4)
    smooth = values.rolling(_SMOOTHING, center=True, min_periods=1).mean()
    axes.plot(steps, smooth, color="#1f5fa8")
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e6e8eb")
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Type", "Format")))
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def _curves(history: Sequence[Mapping[str, float]]) -> dict[str, str]:
    table = pd.DataFrame(history)
    return {title: _plot(table["step"], table[name]) for name, title in _CURVES.items()}


def render(report: Mapping[str, Any]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("normfast.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    template = environment.get_template("report.html.jinja")
    return template.render(
        **report,
        curves=_curves(report["history"]) if report["history"] else {},
        smoothing=_SMOOTHING,
    )
