"""Progress on standard error: a bar on a terminal, and elsewhere a line for each step."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol, TypeVar

from rich import progress
from rich.console import Console

T = TypeVar("T")

_SHOWN = (("reward", "reward {:.3f}"), ("kl", "KL {:.2f}"), ("length", "length {:.1f}"))


class Advance(Protocol):
    def __call__(self, count: float = 1, figures: str = "") -> None:
        """Add `count` to the work done, and show `figures` beside it."""


def stage(title: str, show: bool) -> None:
    """Print a line, and flush it, as a stage of the work starts."""
    Console(stderr=True, quiet=not show).out(title, highlight=False)


@contextmanager
def counting(title: str, total: int, show: bool, done: float = 0) -> Iterator[Advance]:
    """Show a stage that has `total` units of work, and yield the function that counts them."""
    console = Console(stderr=True, highlight=False)
    if show and (console.is_interactive or console.is_jupyter):
        columns = (
            progress.TextColumn(title),
            progress.BarColumn(bar_width=None),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.description}"),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
        )
        with progress.Progress(
            *columns, console=console, refresh_per_second=1, speed_estimate_period=120
        ) as bar:
            task = bar.add_task("", total=total, completed=int(done))
            yield lambda count=1, figures="": bar.update(task, advance=count, description=figures)
        return

    def print_line(count: float = 1, figures: str = "") -> None:
        nonlocal done
        done += count
        stage(f"{title} {int(done)}/{total}  {figures}".rstrip(), show)

    print_line(0)
    yield print_line


def track(items: Sequence[T], title: str, show: bool) -> Iterator[T]:
    """Yield the items, and count each as done when the next is asked for."""
    with counting(title, len(items), show) as advance:
        for item in items:
            yield item
            advance()


@contextmanager
def training(done: int, steps: int, show: bool) -> Iterator[Callable[[Mapping[str, float]], None]]:
    """Yield a function to call with each step's metrics."""
    with counting("Training", steps, show, done) as advance:
        yield lambda record: advance(
            1, "  ".join(form.format(record[name]) for name, form in _SHOWN if name in record)
        )


def evaluating(prompts: int, show: bool) -> AbstractContextManager[Advance]:
    """Count the prompts of an evaluation."""
    return counting("Evaluating", prompts, show)
