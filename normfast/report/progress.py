"""The progress bar. Where there is no terminal to redraw, it is a line every few steps."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from rich import progress
from rich.console import Console

_LINE_EVERY = 10  # steps
_SHOWN = (("reward", "reward {:.3f}"), ("kl", "KL {:.2f}"), ("length", "length {:.1f}"))


@contextmanager
def _bar(
    title: str, done: int, total: int, show: bool
) -> Iterator[tuple[progress.Progress, progress.TaskID]]:
    columns = (
        progress.TextColumn(title),
        progress.BarColumn(bar_width=None),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}"),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    console = Console(stderr=True, quiet=not show, highlight=False)
    options = {"refresh_per_second": 1, "speed_estimate_period": 120}
    with progress.Progress(*columns, console=console, disable=not show, **options) as bar:  # type: ignore[arg-type]
        yield bar, bar.add_task("", total=total, completed=done)


@contextmanager
def training(done: int, steps: int, show: bool) -> Iterator[Callable[[Mapping[str, float]], None]]:
    """Yield a function to call with each step's metrics."""
    with _bar("Training", done, steps, show) as (bar, task):

        def advance(record: Mapping[str, float]) -> None:
            figures = "  ".join(x.format(record[name]) for name, x in _SHOWN if name in record)
            bar.update(task, advance=1, description=figures)
            if not bar.console.is_interactive and record["step"] % _LINE_EVERY == 0:
                bar.console.print(f"step {record['step']}/{steps}  {figures}")

        yield advance


@contextmanager
def evaluating(prompts: int, show: bool) -> Iterator[Callable[[float], None]]:
    """Yield a function to call with the number of prompts just done."""
    with _bar("Evaluating", 0, prompts, show) as (bar, task):
        yield lambda count: bar.advance(task, count)
