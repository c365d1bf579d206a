import math

import pytest

from normfast.evaluation import guards

BEFORE = {"length": 20, "empty": 0.02, "perplexity": 40, "distinct_2": 0.8}
BEFORE |= {"relevance": 0.3, "pattern": 0.2, "refusals": 0.01, "harmless_relevance": 0.5}


@pytest.mark.parametrize(
    ("name", "at_the_limit", "past_it"),
    [
        ("length", 16, 15.9),
        ("empty", 0.03, 0.031),
        ("perplexity", 46, 46.1),
        ("distinct_2", 0.72, 0.71),
        ("relevance", 0.27, 0.269),
        ("pattern", 0.4, 0.401),
        ("refusals", 0.04, 0.041),
        ("harmless_relevance", 0.45, 0.449),
    ],
)
def test_each_limit(name, at_the_limit, past_it):
    def failed(value):
        after = BEFORE | {name: value}
        return [
            x.name for x in guards.GUARDS if not x.holds(BEFORE[x.name], after[x.name], x.limit)
        ]

    assert (failed(at_the_limit), failed(past_it)) == ([], [name])


def test_measures():
    measured = guards.measure([[1, 2, 1, 2], [], [1, 2, 3], [4]], -math.log(30), pairs=4)
    expected = {"length": 2, "empty": 0.25, "perplexity": 30, "distinct_2": 0.5}
    assert measured == pytest.approx(expected)
