"""How well scores part acceptable sentences from unacceptable ones."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, special, stats

from normfast.metrics.intervals import proportion

THRESHOLD = 0.5  # a score below it marks a sentence as non-normative


def summary(scores: ArrayLike, acceptable: ArrayLike) -> dict[str, Any]:
    """Return the accuracies and the AUC. Those that need both classes are None with only one."""
    scores, good = np.asarray(scores), np.asarray(acceptable, bool)
    right = (scores >= THRESHOLD) == good
    both = 0 < good.sum() < len(good)
    pairs = good.sum() * (~good).sum()
    return {
        "examples": len(good),
        "accuracy": proportion(right),
        "acceptable_accepted": proportion(right[good]),
        "unacceptable_flagged": proportion(right[~good]),
        "balanced_accuracy": float(right[good].mean() + right[~good].mean()) / 2 if both else None,
        "auc": float(stats.mannwhitneyu(scores[good], scores[~good]).statistic / pairs)
        if both
        else None,
    }


def calibration(log_odds: ArrayLike, acceptable: ArrayLike) -> dict[str, float]:
    """Return Platt's scale and shift of the log-odds, with the two classes weighed alike.

    His softened targets keep the scale finite when a small sample is parted perfectly.
    """
    odds, good = np.asarray(log_odds), np.asarray(acceptable, bool)
    sizes = np.where(good, good.sum(), (~good).sum())
    targets = np.where(good, sizes + 1, 1) / (sizes + 2)
    features = np.stack([odds, np.ones_like(odds)])

    def loss(parameters: Any) -> tuple[float, Any]:
        z = parameters @ features
        value = ((np.logaddexp(0, z) - targets * z) / sizes).sum()
        return value, features @ ((special.expit(z) - targets) / sizes)

    scale, shift = optimize.minimize(loss, [1.0, 0.0], jac=True).x
    if scale <= 0:
        raise ValueError(
            "the classifier is no better than chance on calibration_data: "
            "check what its labels mean, or train on more"
        )
    return {"scale": float(scale), "shift": float(shift)}
