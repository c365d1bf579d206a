import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

import normfast
from normfast.ops import backend
from normfast.ops.cpu import BUILDS
from normfast.ops.filters import NO_FILTERS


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


@pytest.mark.parametrize(
    ("broken", "chosen"), [([], "cuda"), (["cuda"], "triton"), (["cuda", "triton"], "reference")]
)
@pytest.mark.parametrize("error", [ModuleNotFoundError, RuntimeError])
def test_a_gpu_back_end_gives_way_to_the_next(monkeypatch, broken, chosen, error):
    def load(name, *_):
        if name in broken:
            raise error(f"no {name} here\nand a long trace")
        return SimpleNamespace(name=name)

    monkeypatch.setattr(backend, "load", load)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert [backend.select(torch.device("cuda", i)).name for i in (0, 0)] == [chosen] * 2
    assert len(caught) == bool(broken)
    assert all(f"(no {name} here)" in str(caught[0].message) for name in broken)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
@pytest.mark.parametrize("name", ["cuda", "triton"])
def test_with_no_gpu_its_back_ends_fail_to_launch_and_do_not_crash(name):
    with pytest.raises((ModuleNotFoundError, RuntimeError, AssertionError)):
        kernels, seeds = backend.load(name, torch.device("cpu")), torch.zeros(1, dtype=torch.int64)
        kernels.sample(torch.zeros(1, 2), NO_FILTERS, seeds, 0, False)
