import pytest
import torch

from normfast.devices import choose_device, has_bf16


def test_the_default_is_a_cuda_gpu_or_the_cpu():
    assert choose_device().type == ("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), False), ((8, 0), True)])
def test_a_gpu_has_bf16_from_ampere_on(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert has_bf16(torch.device("cuda")) == expected


@pytest.mark.parametrize(
    ("wanted", "message"), [("gpu", "such as 'cpu'"), ("cuda:99", "cuda:99 is not available")]
)
def test_a_device_that_is_not_there_is_named(wanted, message):
    with pytest.raises(ValueError, match=message):
        choose_device(wanted)
