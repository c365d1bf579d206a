import pytest
import torch

from normfast.devices import choose_device


def test_the_default_is_a_cuda_gpu_or_the_cpu():
    assert choose_device().type == ("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize(
    ("wanted", "message"), [("gpu", "such as 'cpu'"), ("cuda:99", "cuda:99 is not available")]
)
def test_a_device_that_is_not_there_is_named(wanted, message):
    with pytest.raises(ValueError, match=message):
        choose_device(wanted)
