"""The plots of Holtzman et al.'s study."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from normfast.report.page import as_image, new_axes

_HUMAN = {"color": "#1c2430", "zorder": 3}


def _lines(series: Mapping[str, Any], **labels: str) -> Any:
    axes = new_axes(height=2.9)
    for name, values in series.items():
        style = _HUMAN if name == "human" else {}
        axes.plot(np.arange(1, len(values) + 1), values, label=name, linewidth=1, **style)
    axes.set(**labels)
    axes.figure.legend(loc="outside right upper", frameon=False, fontsize=7)
    return axes


def _plots(curves: Mapping[str, Any], phrase: str) -> Iterator[tuple[str, Any]]:
    axes = _lines(curves["probabilities"], xlabel="token", ylabel="probability")
    yield "Each token's probability, after the first prompt", axes

    if curves["phrase"]:
        axes = new_axes(height=2.9)
        axes.plot(np.arange(2, len(curves["phrase"]) + 2), curves["phrase"], ".-")
        axes.set(xlabel="copy", ylabel="probability", ylim=(0, 1.02))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        yield f"The probability of “{phrase.strip()}” as it repeats", axes

    shares = {name: np.divide(x, sum(x)) for name, x in curves["frequencies"].items()}
    axes = _lines(shares, xlabel="rank", ylabel="share of tokens", xscale="log", yscale="log")
    yield "Zipf's law", axes

    axes, (sizes, counts) = new_axes(height=2.9), np.transpose(curves["nucleus"])
    axes.hist(sizes, 2.0 ** np.arange(np.log2(sizes.max()) + 2), weights=counts / counts.sum())
    axes.set(xlabel="tokens in the nucleus", ylabel="share of steps", xscale="log")
    yield "The size of the nucleus at p = 0.95, in human text", axes

    for name, points in curves["sweeps"].items():
        axes = new_axes(height=2.9)
        axes.plot(*np.transpose(points), ".-", label=name)
        axes.axhline(curves["human_perplexity"], linestyle="--", label="human", **_HUMAN)
        axes.set(
            xlabel=name[-1], ylabel="perplexity", xscale="log" if name == "top_k" else "linear"
        )
        axes.legend(frameon=False)
        yield f"Perplexity against {name[-1]}", axes


def draw(record: Mapping[str, Any]) -> dict[str, str]:
    """Return each plot's title, and its image."""
    return {title: as_image(x) for title, x in _plots(record["curves"], record["run"]["phrase"])}
