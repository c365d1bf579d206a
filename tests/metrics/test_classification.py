import numpy as np
import pytest
from scipy.special import expit
from sklearn import metrics

from normfast.metrics.agreement import krippendorff_alpha
from normfast.metrics.classification import calibration, summary
from normfast.metrics.sentiment import four_way


def test_the_summary_is_scikit_learns():
    rng = np.random.default_rng(0)
    good = rng.random(200) < 0.8
    scores = expit(rng.normal(good, 1.5)).round(1)
    found = summary(scores, good)
    assert found["accuracy"]["value"] == metrics.accuracy_score(good, scores >= 0.5)
    assert found["auc"] == pytest.approx(metrics.roc_auc_score(good, scores))
    balanced = metrics.balanced_accuracy_score(good, scores >= 0.5)
    assert found["balanced_accuracy"] == pytest.approx(balanced)
    one_class = summary([0.9, 0.1], [True, True])
    assert one_class["auc"] is None and one_class["unacceptable_flagged"]["value"] is None


def test_calibration_recovers_the_even_odds_of_uneven_classes():
    rng = np.random.default_rng(0)
    good = np.arange(40_000) % 10 > 0
    true_odds = 2 * rng.normal(2.0 * good - 1)  # of two unit normals, at -1 and 1
    found = calibration(4 * true_odds + 6, good)
    assert found == pytest.approx({"scale": 0.25, "shift": -1.5}, rel=0.05)


def test_alpha_is_that_of_krippendorffs_binary_example():
    votes = np.array([[0, 1, 0, 0, 0, 0, 0, 0, 1, 0], [1, 1, 1, 0, 0, 1, 0, 0, 0, 0]]).sum(0)
    assert krippendorff_alpha(votes, 2 - votes) == pytest.approx(0.095, abs=5e-4)
    assert krippendorff_alpha(np.array([3, 0, 1]), np.array([0, 2, 0])) == 1
    assert krippendorff_alpha(np.array([3, 2]), np.array([0, 0])) is None


def test_the_four_way_split():
    texts = ["Sad, sad and glad.", "So glad!", "A table.", "SAD", "glad"]
    split = four_way(texts, [0.9, 0.1, 0.9, 0.2, 0.5], {"sad": -0.5, "glad": 0.75})
    assert list(split.values())[:4] == [2, 1, 1, 1] and split["agreement"]["value"] == 0.6
