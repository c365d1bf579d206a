"""Checking a workload's entries, and then timing them in turn."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch

from normfast.ops.backend import first_line

TURN = 0.05  # seconds: a quick call is repeated for this long


class Entry(NamedTuple):
    run: Callable[..., Any]
    prepare: Callable[[], tuple[Any, ...]] = tuple  # run's arguments, made outside the clock


class Cost(NamedTuple):
    """What one pass over some weights cannot do without."""

    size: float  # bytes that are read from memory
    operations: Mapping[str, float]  # additions and multiplications: "fp32", "half" or "integer"


class Workload(NamedTuple):
    entries: Mapping[str, Entry]  # normfast's first
    is_right: Callable[[Any], bool]  # of an entry's first result
    limits: Mapping[str, Entry] = {}  # what the machine needs just to move the data
    threads: int | None = None
    costs: Sequence[Cost] = ()  # where no entry of `limits` could show the least time


Workloads = Iterator[tuple[str, Callable[[], Workload]]]  # each is built only if it is wanted


@contextmanager
def using_threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _turn(entry: Entry) -> float:
    times: list[float] = []
    end = time.perf_counter() + TURN
    while not times or time.perf_counter() < end:
        arguments = entry.prepare()
        start = time.perf_counter()
        entry.run(*arguments)
        times.append(time.perf_counter() - start)
        del arguments  # before the next are made, since they may hold threads
    return median(times)


def take_turns(entries: Mapping[str, Entry], rounds: int) -> dict[str, list[float]]:
    """Return each entry's seconds in each round.

    The order rotates, so that none always goes first.
    """
    names = list(entries)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for first in range(rounds):
        for name in np.roll(names, -first):
            seconds[name].append(_turn(entries[name]))
    return seconds


def _spread(values: Any) -> dict[str, float]:
    low, middle, high = np.quantile(values, [0.25, 0.5, 0.75]).tolist()
    return {"value": middle, "low": low, "high": high}


def measure(workload: Workload, rounds: int) -> list[dict[str, Any]]:
    """Return a row for each entry. One that fails or is wrong has a `fault`, and is not timed.

    A ratio is an entry's time over normfast's in the same round, which cancels a machine's drift.
    """
    entries, failures = {**workload.entries, **workload.limits}, {}
    ours = next(iter(entries))
    with using_threads(workload.threads):
        for name, entry in entries.items():  # this is also the warm-up
            try:
                result = entry.run(*entry.prepare())
            except Exception as error:  # a peer that lacks the model, a compiler, an instruction...
                if name == ours:
                    raise
                failures[name] = f"failed: {first_line(error)[:120]}"
                continue
            if name in workload.entries and not workload.is_right(result):
                failures[name] = "wrong result"
        sound = {name: x for name, x in entries.items() if not {name, ours} & failures.keys()}
        seconds = take_turns(sound, rounds)
    return [
        {
            "entry": name,
            "is_limit": name in workload.limits,
            "fault": failures.get(name),
            "seconds": _spread(seconds[name]) if name in sound else None,
            "ratio": _spread(np.divide(seconds[name], seconds[ours])) if name in sound else None,
        }
        for name in entries
    ]
