"""Every launch that the Triton back end makes, compiled for a GPU that is not there."""

import re
from types import SimpleNamespace

import pytest
import torch

from normfast.ops.filters import make_filters
from normfast.ops.reference import Scoring
from tests.gpu.emulation import ROOT

triton = pytest.importorskip("triton")


@pytest.fixture(params=[80, 90], ids="sm_{}".format)
def compiled(request, monkeypatch):
    """The kernels that have been launched, which are compiled for those arguments and not run."""
    from triton.backends.compiler import GPUTarget

    from normfast.ops import triton as backend

    driver = SimpleNamespace(
        get_current_device=lambda: request.param,  # Triton keeps a cache for each device
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", request.param, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    kernels = []

    def launch(kernel, programs, *arguments, **options):
        kernels.append(kernel.warmup(*arguments, grid=(programs,), **options))
        assert f".target sm_{request.param}" in kernels[-1].asm["ptx"] and kernels[-1].asm["cubin"]

    monkeypatch.setattr(backend, "_launch", launch)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # so that no result is read
    return kernels


def launch_all(logits, extras):
    """With `extras`, every optional argument is given."""
    from normfast.ops.triton import Triton

    kernels, ids, ones = Triton(), torch.arange(2), torch.ones(2)
    filters = make_filters(logits, ones if extras else 1.0, 50, 0.9, 0.0)
    kernels.sample(logits, filters, ids, ids[0] if extras else 1, extras)
    kernels.filter_logits(logits, filters, 1)
    kernels.beam_step(logits[None], ones[None], 2, True, ids if extras else ids[:0])
    normalizers = kernels.cross_entropy(logits, ids, 1.0)[1]
    kernels.cross_entropy_backward(logits, ids, normalizers, ones, 1.0)
    kernels.cross_entropy_into_grad(logits, ids, ones, 1.0)
    states = logits.new_empty(2, 4, 64)
    scoring = Scoring(1.0, 5, 2.0, torch.ones(4, 1)) if extras else Scoring(1.0)
    kernels.attention(states, states, states, ids[:, None], ids, scoring)


@pytest.mark.parametrize(
    ("dtype", "vocab", "extras"),
    [
        (torch.bfloat16, 128_256, False),
        pytest.param(torch.float32, 50_257, True, marks=pytest.mark.full),
        pytest.param(torch.float16, 601, True, marks=pytest.mark.full),
        pytest.param(torch.float32, 2, False, marks=pytest.mark.full),
        pytest.param(torch.bfloat16, 1, True, marks=pytest.mark.full),  # Triton makes 1 a constant
    ],
    ids=str,
)
def test_every_kernel_compiles(compiled, dtype, vocab, extras):
    launch_all(torch.empty(2, vocab, dtype=dtype), extras)
    source = "".join(path.read_text() for path in ROOT.glob("kernels/*.py"))
    programs = re.findall(r"^def (\w+)\(\n(?:.+\n)+?\) -> None:", source, re.MULTILINE)
    assert {kernel.name for kernel in compiled} == set(programs)
