"""HUSE (Hashimoto, Zhang and Liang 2019): how hard a model's texts are to tell from people's."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from normfast.metrics.intervals import Scores

NEIGHBOURS = 16
_TIE = 1e-9  # mean ratings are often equally far apart, and rounding must not decide among them


class Huse(NamedTuple):
    """The result of `huse`. Each score is about 1 at best, and 0 at worst.

    Attributes:
        huse: how hard the model's texts are to tell from people's, by ratings and probabilities.
        huse_q: the same by ratings alone, which measures quality.
        huse_d: 1 + huse - huse_q, which measures diversity.
    """

    huse: float
    huse_q: float  # quality: by the ratings alone
    huse_d: float


def _twice_the_error(features: Scores, is_model: Scores) -> float:
    """Return twice the error of a leave-one-out vote of neighbours. A tie goes to "human"."""
    spread = features.std(0)
    points = features / np.where(spread > _TIE, spread, np.inf)
    everyone = KDTree(points)
    radii = everyone.query(points, [NEIGHBOURS + 1])[0][:, 0] + _TIE
    votes = everyone.query_ball_point(points, radii, return_length=True) - 1
    for_model = KDTree(points[is_model]).query_ball_point(points, radii, return_length=True)
    return float(2 * ((2 * (for_model - is_model) > votes) != is_model).mean())


def _mean_ratings(ratings: Iterable[Any]) -> Scores:
    means = []
    for index, own in enumerate(ratings):
        given = np.array(own.tolist() if hasattr(own, "tolist") else own, float)
        if np.isnan(given).all():
            raise ValueError(
                f"text {index} has no rating: leave it out, with one of the other kind"
            )
        means.append(np.nanmean(given))
    return np.array(means)


def huse(
    ratings: Iterable[Any], logprobs: ArrayLike, lengths: ArrayLike, is_model: ArrayLike
) -> Huse:
    """Return HUSE, from a value for each text. Half of them should be the model's.

    Args:
        ratings: its mean typicality, or its raters' values, with None or NaN for a gap.
        logprobs: its total log-probability under the model, as the model was sampled.
        lengths: its length.
        is_model: whether the model wrote it.
    """
    means, kinds = _mean_ratings(ratings), np.asarray(is_model)
    logprobs, lengths = np.asarray(logprobs, float), np.asarray(lengths, float)
    if len({x.shape for x in (means, logprobs, lengths, kinds)}) > 1:
        raise ValueError(
            "ratings, logprobs, lengths and is_model must each have one value for each text, got "
            f"{len(means)}, {logprobs.size}, {lengths.size} and {kinds.size}"
        )
    if kinds.dtype.kind not in "biuf" or not np.isin(kinds, (0, 1)).all():
        raise ValueError("is_model must hold only True and False")
    if len(kinds) <= NEIGHBOURS or kinds.all() or not kinds.any():
        raise ValueError(
            f"HUSE needs more than {NEIGHBOURS} texts, both people's and the model's: "
            f"{int(kinds.sum())} of these {len(kinds)} are the model's"
        )
    if not (lengths > 0).all():
        raise ValueError(f"text {(lengths > 0).argmin()} is empty: leave it out")
    features = np.stack([means, logprobs / lengths], 1)
    if not (finite := np.isfinite(features).all(1)).all():
        raise ValueError(
            f"text {finite.argmin()} has a rating or log-probability that is not finite: "
            "mix a truncated sampler's probabilities with the full distribution's"
        )
    both, quality = (_twice_the_error(x, kinds.astype(bool)) for x in (features, features[:, :1]))
    return Huse(both, quality, 1 + both - quality)
