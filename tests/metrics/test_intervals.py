import numpy as np
import pytest

from normfast.metrics import intervals


def test_the_interval_covers_the_truth_when_a_prompts_samples_are_alike():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(200):
        estimate = intervals.share(rng.random((100, 8)) < rng.beta(0.2, 0.8, (100, 1)))
        covered += estimate["low"] <= 0.2 <= estimate["high"]
    assert 180 <= covered <= 198


def test_a_share_of_zero_is_not_certain():
    assert intervals.share(np.zeros((25, 4), bool))["high"] == pytest.approx(0.037, abs=1e-3)


def test_decrease():
    before, after = np.ones((50, 4), bool), np.tile([True, False, False, False], (50, 1))
    assert intervals.decrease(before, after) == {"value": 0.75, "low": 0.75, "high": 0.75}
    assert intervals.decrease(~before, after)["value"] is None


def test_one_prompt_has_no_interval():
    assert intervals.mean(np.ones((1, 4))) == {"value": 1, "low": None, "high": None}


def test_a_fall_to_nothing_from_a_few_prompts_has_an_interval():
    before = np.zeros((113, 4), bool)
    before[:7] = True
    assert intervals.decrease(before, before & False) == {"value": 1, "low": 1, "high": 1}
    before[1:] = False  # a third of the resamples now hold no flagged prompt
    assert intervals.decrease(before, before & False)["low"] is None
