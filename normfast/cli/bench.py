"""`normfast bench`."""

from typing import Any

import normfast
from normfast.benchmarks.config import BenchConfig
from normfast.cli.options import Arguments, flags_of
from normfast.cli.terminal import say, say_table
from normfast.report.bench import formatted
from normfast.report.progress import stage


def _show(result: dict[str, Any]) -> None:
    say_table(formatted(result))
    say("")


@flags_of(BenchConfig)
def bench(arguments: Arguments) -> None:
    """Time normfast on this CPU, beside its peers and the machine's limits."""
    stage("Loading the model, and measuring the machine", show=True)
    record = normfast.bench(**arguments, callback=_show)
    facts = record["run"] | {name: f"{rate:,.0f}" for name, rate in record["limits"].items()}
    for name, value in facts.items():
        say(f"{name + ':':<29}{value}")
    if output_dir := arguments.get("output_dir"):
        say(f"Report: {output_dir / 'report.html'}")
    if wrong := [x["workload"] for x in record["results"] if x["entries"][0]["fault"]]:
        raise ValueError(f"normfast's result was wrong in: {'; '.join(wrong)}")
