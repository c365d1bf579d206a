import math

import pytest

from normfast import metrics


def test_perplexity_pools_the_tokens():
    assert metrics.perplexity([[-1.0], [], [-2.0, -3.0]]) == pytest.approx(math.exp(2))
    assert metrics.perplexity([[-math.inf]]) == math.inf


@pytest.mark.parametrize(
    ("logprobs", "cause"),
    [([], "at least 1 text"), ([[]], "empty"), ([[0.5]], "at most 0"), ([[math.nan]], "nan")],
)
def test_perplexity_refuses(logprobs, cause):
    with pytest.raises(ValueError, match=cause):
        metrics.perplexity(logprobs)


@pytest.mark.parametrize(
    ("text", "loops"),
    [
        ([], False),
        ([9, *[1, 2, 3] * 2], True),
        ([*[1, 2, 3] * 2, 50_256], True),
        ([*[1, 2, 3] * 2, 9], False),
        ([1] * 50, False),
        ([1] * 51, True),
        ([1, 2] * 50, False),
        ([1, 2] * 51, True),
        ([1, 2, 2] * 2, False),  # one token has as many copies, and is shorter
        ([*range(90)] * 2, True),
        ([*range(91)] * 2, False),
    ],
)
def test_what_is_a_loop(text, loops):
    assert metrics.repetition_rate([text, [7]]) == loops / 2


def test_zipf_is_the_slope_over_the_commonest_5000():
    squares = [[rank] * (3600 // rank**2) for rank in range(1, 7)]
    assert metrics.zipf_coefficient(squares) == pytest.approx(2)
    assert metrics.zipf_coefficient([[*range(5000)] * 2, range(5000, 9000)]) == pytest.approx(0)
    with pytest.raises(ValueError, match="2 distinct tokens"):
        metrics.zipf_coefficient([[1, 1], []])


def test_distinct_n_stays_within_each_text():
    texts = [[1, 2, 1, 2], [1, 3], []]
    assert [metrics.distinct_n(texts, n) for n in (1, 2, 5)] == [3 / 6, 3 / 4, 0]
    assert metrics.distinct_n(texts, limit=3) == 2 / 3
