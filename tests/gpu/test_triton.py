"""Every launch that the Triton back end makes, compiled for a GPU that is not there."""

import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from normfast.ops import check, fused_step
from normfast.ops.blocks import Activation, Attention, Block, Blocks, Buffers, Mlp, Norm, Projection
from normfast.ops.filters import make_filters
from normfast.ops.reference import Scoring
from tests.gpu.emulation import ROOT

triton = pytest.importorskip("triton")


@pytest.fixture(
    params=[*(pytest.param(sm, marks=pytest.mark.full) for sm in (75, 80)), 90], ids="sm_{}".format
)
def compiled(request, monkeypatch):
    """The kernels that have been launched, which are compiled for those arguments and not run."""
    from normfast.ops import triton as backend
    from tests.gpu.triton_variants import absent_gpu

    monkeypatch.setattr(triton.runtime.driver, "_active", absent_gpu(request.param))
    kernels = []

    def launch(kernel, programs, *arguments, **options):
        variant = backend._variant(kernel, arguments)
        kernels.append(variant.warmup(*arguments, grid=(programs,), **options))
        assert f".target sm_{request.param}" in kernels[-1].asm["ptx"] and kernels[-1].asm["cubin"]
        assert kernels[-1].metadata.shared <= 65_536, "a T4 has no more shared memory"

    monkeypatch.setattr(backend, "launch", launch)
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
    kernels.cross_entropy_and_entropy(logits, ids, 1.0, 2.0, torch.ones(2, 2))
    states = logits.new_empty(2, 4, 64)
    scoring = Scoring(1.0, 5, 2.0, torch.ones(4, 1)) if extras else Scoring(1.0)
    kernels.attention(states, states, states, ids[:, None], ids, scoring)
    kernels.span_attention(
        states, states, states, ids[:, None].expand(2, 600), ids, ids, Scoring(1)
    )
    step(logits.dtype, example=extras)


def step(dtype, example):
    """A fused step of the blocks that have every feature, or of one in the shape of Llama 8B's."""
    from normfast.ops.triton import Triton

    def layers(*shapes):
        return [Projection(torch.empty(shape, dtype=dtype)) for shape in shapes]

    width, ids = 42 if example else 4096, torch.ones(2, dtype=torch.int64)
    norm = Norm(torch.empty(width, dtype=dtype), None, 1e-5)
    attention = Attention(layers((6144, width)), layers((width, 4096)), 32, 8, 128, 1.0, norm)
    mlp = Mlp(layers((64, width)), layers((width, 32)), Activation.SILU, True, norm)
    model = Blocks([Block(attention._replace(rotation=0), mlp)], norm)
    buffers = Buffers([torch.empty(2, 1024, dtype=dtype)] * 2, [torch.empty(2, 128)])
    with mock.patch("normfast.ops.backend.select", lambda _: Triton()):
        blocks = check.example_blocks(dtype) if example else (model, buffers)
        fused_step.run_step(*blocks, torch.empty(2, width), ids[:, None], ids)


@pytest.mark.parametrize(
    ("dtype", "vocab", "extras"),
    [
        (torch.bfloat16, 128_256, False),
        pytest.param(torch.float32, 50_257, True, marks=pytest.mark.full),
        pytest.param(torch.float16, 601, True, marks=pytest.mark.full),
        pytest.param(torch.float32, 2, False, marks=pytest.mark.full),
        pytest.param(torch.bfloat16, 1, True, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_every_kernel_compiles(compiled, dtype, vocab, extras):
    launch_all(torch.empty(2, vocab, dtype=dtype), extras)
    source = "".join(path.read_text() for path in ROOT.glob("kernels/*.py"))
    programs = re.findall(r"^def (\w+)\(\n(?:.+\n)+?\) -> None:", source, re.MULTILINE)
    assert {kernel.name for kernel in compiled} == set(programs)


def test_a_step_spills_no_register(compiled, tmp_path):
    from normfast.ops.triton import Triton

    step(torch.bfloat16, example=False)
    wide, ids = torch.empty(2, 4, 256, dtype=torch.bfloat16), torch.arange(2)
    Triton().attention(wide, wide, wide, ids[:, None], ids, Scoring(1.0))
    nvdisasm = Path(triton.__file__).parent / "backends/nvidia/bin/nvdisasm"
    for kernel in compiled:
        (tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        code = subprocess.check_output([nvdisasm, "-c", tmp_path / "kernel.cubin"], text=True)
        assert "LDG.E.128" in code and not re.search(r"\b(STL|LDL)", code), kernel.name


@pytest.mark.parametrize("compiled", [75], indirect=True)
@pytest.mark.parametrize(
    "dtype",
    [
        torch.float16,
        *(pytest.param(x, marks=pytest.mark.full) for x in (torch.float32, torch.bfloat16)),
    ],
    ids=str,
)
def test_heads_of_256_fit_a_t4(compiled, dtype):
    from normfast.ops.triton import Triton

    wide, ids = torch.empty(2, 4, 256, dtype=dtype), torch.arange(2)
    Triton().attention(wide, wide, wide, ids[:, None].expand(2, 600), ids, Scoring(1.0))
    assert len(compiled) == 2


def test_aligned_logits_are_read_16_bytes_at_a_time(compiled):
    from normfast.ops.triton import Triton

    logits = torch.empty(2, 128_256, dtype=torch.bfloat16)
    Triton().cross_entropy_into_grad(logits, torch.arange(2), torch.ones(2), 1.0)
    assert all(re.search(rf"{x}\.global\.v4\.b32", compiled[0].asm["ptx"]) for x in ("ld", "st"))


@pytest.mark.full
def test_the_suite_needs_few_variants():
    """`make gpu-check` has to compile them all."""
    arguments = ["-p", "tests.gpu.triton_variants", "tests/ops", "--backend=baseline"]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not full", *arguments]
    output = subprocess.check_output(command, cwd=ROOT, text=True)
    assert 8 <= int(re.search(r"(\d+) Triton variants", output)[1]) <= 200


def test_attention_reads_the_cache_16_bytes_at_a_time(compiled):
    from normfast.ops.triton import Triton

    states, ids = torch.empty(2, 4, 64, dtype=torch.bfloat16), torch.arange(2)
    Triton().attention(states, states, states, ids[:, None], ids, Scoring(1.0))
    ptx = compiled[0].asm["ptx"]
    assert "ld.global.v4.b32" in ptx and "ld.global.b16" not in ptx
    assert ("mma." in ptx) == (".target sm_75" not in ptx)
