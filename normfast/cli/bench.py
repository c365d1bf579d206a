"""`normfast bench`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import normfast
from normfast.cli.terminal import say, say_table
from normfast.report.bench import formatted
from normfast.settings import BENCH_MODEL, BENCH_ROUNDS


def _show(result: dict[str, Any]) -> None:
    say_table(formatted(result))
    say("")


def bench(
    model: Annotated[str, Option(help="A hub name or folder.")] = BENCH_MODEL,
    only: Annotated[
        list[str] | None, Option(help="Part of a workload's name, such as int8. Repeatable.")
    ] = None,
    rounds: Annotated[int, Option(help="Turns for each entry.")] = BENCH_ROUNDS,
    threads: Annotated[int | None, Option(show_default="torch's")] = None,
    output_dir: Annotated[Path | None, Option(help="A new folder, for a page of plots.")] = None,
) -> None:
    """Time normfast on this CPU, beside its peers and the machine's limits."""
    record = normfast.bench(
        model,
        only=only or (),
        rounds=rounds,
        threads=threads,
        output_dir=output_dir,
        callback=_show,
    )
    facts = record["run"] | {name: f"{rate:,.0f}" for name, rate in record["limits"].items()}
    for name, value in facts.items():
        say(f"{name + ':':<29}{value}")
    if output_dir:
        say(f"Report: {output_dir / 'report.html'}")
    if wrong := [x["workload"] for x in record["results"] if x["entries"][0]["fault"]]:
        raise ValueError(f"normfast's result was wrong in: {'; '.join(wrong)}")
