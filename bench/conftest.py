"""The comparisons that `normfast bench` leaves out, and their closing table of ratios.

In each group, a peer's median time is divided by that of each entry named "normfast...", from the
same run.
"""

from collections import defaultdict
from typing import Any

import pytest
import torch

from normfast.ops import backend

_results: dict[str, dict[str, dict[str, float]]] = defaultdict(dict)


@pytest.fixture
def record() -> Any:
    """record(group, entry, seconds=..., megabytes=...) enters a result in the closing table."""
    return lambda group, entry, **figures: _results[group].update({entry: figures})


@pytest.fixture
def measure(benchmark: Any, record: Any) -> Any:
    """Time `function(*setup())` on pytest-benchmark, with the set-up outside the clock."""

    def run(group: str, entry: str, function: Any, setup: Any, rounds: int) -> Any:
        benchmark.group = group
        result = benchmark.pedantic(
            function, setup=lambda: (setup(), {}), rounds=rounds, warmup_rounds=max(2, rounds // 10)
        )
        record(group, entry, seconds=benchmark.stats["median"])
        return result

    return run


def pytest_terminal_summary(terminalreporter: Any) -> None:
    write = terminalreporter.write_line
    terminalreporter.section("peer / normfast")
    write(", ".join(f"{k}: {v}" for k, v in backend.select(torch.device("cpu")).describe().items()))
    for group, entries in _results.items():
        write(group)
        ours = [figures for entry, figures in entries.items() if entry.startswith("normfast")]
        for entry, figures in entries.items():
            line = f"  {entry:<24}"
            for name, unit, scale in (("seconds", "ms", 1e3), ("megabytes", "MB", 1)):
                if name in figures:
                    line += f"{scale * figures[name]:>11.3f} {unit}"
                    line += "".join(f"{figures[name] / our[name]:>8.2f}×" for our in ours)
            write(line)
