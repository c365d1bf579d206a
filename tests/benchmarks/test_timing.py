import itertools

import pytest
import torch

from normfast.benchmarks import timing
from normfast.benchmarks.timing import Entry, Workload, measure


class Clock:
    """Passes only when an entry says so."""

    def __init__(self):
        self.now, self.calls = 0.0, []

    def perf_counter(self):
        return self.now

    def entry(self, name, *seconds, result=1):
        lengths = itertools.cycle(seconds)

        def run():
            self.calls.append(name)
            self.now += next(lengths)
            return result

        def prepare():
            self.now += 100
            return ()

        return Entry(run, prepare)


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(timing, "time", Clock())
    return timing.time


def test_entries_take_turns_and_ratios_are_within_rounds(clock):
    entries = {"a": clock.entry("a", 9, 1, 2, 4), "b": clock.entry("b", 9, 3, 6, 12)}
    ours, peer = measure(Workload(entries, bool), 3)
    assert "".join(clock.calls) == "ab" + "ab" + "ba" + "ab"
    assert ours["seconds"] == {"value": 2, "low": 1.5, "high": 3}
    assert peer["ratio"] == {"value": 3, "low": 3, "high": 3}


def test_a_wrong_or_failing_peer_is_named_and_not_timed(clock):
    entries = {"a": clock.entry("a", 1), "b": clock.entry("b", 1, result=0)}
    entries["c"] = Entry(lambda: 1 / 0)
    rows = measure(Workload(entries, bool, {"read": clock.entry("r", 1, result=0)}), 2)
    assert [x["fault"] for x in rows] == [None, "wrong result", "failed: division by zero", None]
    assert [bool(x["ratio"]) for x in rows] == [True, False, False, True]


def test_nothing_is_timed_if_normfast_is_wrong(clock):
    entries = {"a": clock.entry("a", 1, result=0), "b": clock.entry("b", 1)}
    assert not any(row["seconds"] for row in measure(Workload(entries, bool), 2))


def test_a_workloads_threads_last_only_for_it(set_threads):
    set_threads(2)
    (row,) = measure(Workload({"a": Entry(torch.get_num_threads)}, (1).__eq__, threads=1), 1)
    assert row["fault"] is None and torch.get_num_threads() == 2
