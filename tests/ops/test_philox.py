import pytest
import torch

from normfast.ops.philox import exponentials, philox


@pytest.mark.parametrize(
    ("word", "key", "expected"),
    [  # the known answers of Random123
        (0, 0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        (0xFFFFFFFF, -1, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    ],
)
def test_known_answers(word, key, expected):
    assert philox((torch.tensor(word),) * 4, torch.tensor(key)).tolist() == expected


def test_exponentials_are_positive_and_finite_at_the_extremes():
    draws = exponentials(torch.tensor([0, 2**32 - 1]))
    assert (draws > 0).all() and draws.isfinite().all()
