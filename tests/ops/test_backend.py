import sys
import warnings

import pytest
import torch

import normfast
from normfast.ops import backend
from normfast.ops.cpu import BUILDS


@pytest.fixture(autouse=True)
def forgetful():
    backend._select.cache_clear()
    yield
    backend._select.cache_clear()


def test_the_widest_build_is_the_default():
    assert backend.select(torch.device("cpu")).isa == list(BUILDS)[-1]


@pytest.mark.parametrize(
    ("variable", "value"),
    [("NORMFAST_BACKEND", "cuda"), ("NORMFAST_BACKEND", "fast"), ("NORMFAST_CPU_ISA", "sve")],
)
def test_forcing_what_is_absent_is_an_error(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ValueError, match=f"{variable}.*{value}"):
        normfast.sample(torch.zeros(1, 2))


@pytest.mark.parametrize("device", ["mps", "xpu", "cpu"])
def test_a_device_with_no_kernels_gets_the_reference_and_one_warning(monkeypatch, device):
    monkeypatch.setitem(sys.modules, "normfast.ops.cpu", None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [backend.select(torch.device(device)).name for _ in range(3)] == ["reference"] * 3
    assert len(caught) == 1
