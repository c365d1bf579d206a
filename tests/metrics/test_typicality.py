import numpy as np
import pytest

from normfast import metrics


def sample(size=60, gap=0.7):
    """Synthetic ratings."""
    rng, is_model = np.random.default_rng(0), np.arange(size) % 2 == 0
    ratings = (rng.normal(4, 1, (size, 4)) - gap * is_model[:, None]).round().clip(1, 6)
    lengths = rng.integers(5, 20, size)
    return ratings, lengths * (rng.normal(-3, 1, size) + gap * is_model), lengths, is_model


def by_definition(features, is_model):
    points = features / features.std(0)
    distances = np.linalg.norm(points[:, None] - points, axis=-1) + np.diag([np.inf] * len(points))
    near = distances <= np.sort(distances)[:, 15:16] + 1e-9
    return 2 * np.mean((2 * (near & is_model).sum(1) > near.sum(1)) != is_model)


def test_it_is_twice_the_error_of_the_nearest_16():
    ratings, logprobs, lengths, is_model = sample()
    features = np.stack([ratings.mean(1), logprobs / lengths], 1)
    both, quality = (by_definition(x, is_model) for x in (features, features[:, :1]))
    assert 0 < both < 1
    assert metrics.huse(*sample()) == pytest.approx((both, quality, 1 + both - quality))


def test_gaps_are_left_out_of_the_mean_and_the_scale_does_not_matter():
    ratings, *rest = sample()
    gappy = [[*row[: 1 + i % 4], None, np.nan] for i, row in enumerate(ratings.tolist())]
    means = np.array([row[: 1 + i % 4].mean() for i, row in enumerate(ratings)])
    assert metrics.huse(gappy, *rest) == metrics.huse(0.1 * means + 0.3, *rest)


def test_plainly_different_texts_score_0_and_equal_ratings_tell_nothing():
    assert metrics.huse(*sample(gap=9)).huse == 0
    assert metrics.huse([4] * 60, *sample(gap=9)[1:]).huse == 0


@pytest.mark.parametrize(
    ("place", "value", "cause"),
    [
        (0, [[None]] * 60, "text 0 has no rating"),
        (0, [4] * 59, "one value for each"),
        (1, [-np.inf] * 60, "not finite"),
        (2, [0] * 60, "text 0 is empty"),
        (3, [True] * 60, "both people's and the model's"),
        (3, ["True", "False"] * 30, "only True and False"),
    ],
)
def test_bad_input_is_named(place, value, cause):
    arguments = list(sample())
    arguments[place] = value
    with pytest.raises(ValueError, match=cause):
        metrics.huse(*arguments)
