"""The CUDA module as nvcc builds it, how it is launched, and the emulation that tests it."""

import re
import shutil
import subprocess
import sys
import sysconfig
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pybind11
import pytest
import torch

from normfast.ops.cuda import Cuda
from tests.gpu.emulation import CSRC, compile_for_host

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="built and emulated only on Linux")


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.full
def test_it_builds_with_no_spills_and_imports_with_no_driver(tmp_path):
    sources = [CSRC / "bindings/cuda.cpp", *CSRC.glob("cuda/*.cu")]
    includes = [f"-I{x}" for x in (CSRC, pybind11.get_include(), sysconfig.get_path("include"))]
    targets = [f"-gencode=arch=compute_{sm},code=sm_{sm}" for sm in (80, 90)]
    flags = ["-std=c++17", "-shared", "-Xcompiler=-fPIC", "-Xptxas=-v", "--threads=0"]
    command = ["nvcc", *flags, *targets, *includes, *sources, "-o", tmp_path / "_cuda.so"]
    log = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    kernels = set(re.findall(r"\w+_kernel\b", "".join(map(Path.read_text, sources))))
    for kernel, sm in product(kernels, (80, 90)):
        assert re.search(f"Compiling entry function .*{kernel}.* for 'sm_{sm}'", log)
    spills = re.findall(r"(\d+) bytes spill (?:stores|loads)", log)
    assert len(spills) >= 4 * len(kernels) > 0 and set(spills) == {"0"}
    code = "import _cuda; print(_cuda.workspace_bytes(1, 1000, 0))"
    assert int(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path)) > 0


def test_a_launch_is_on_the_tensors_device_and_its_current_stream(monkeypatch):
    current, launches = [0], []

    @contextmanager
    def device(index):
        current.append(index)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda d: SimpleNamespace(cuda_stream=str(d)))
    second = SimpleNamespace(device="cuda:1", get_device=lambda: 1, new_empty=torch.empty)
    Cuda._run(Cuda, lambda where: launches.append((current[-1], *where[:2])), second, None)
    assert launches == [(1, 1, "cuda:1")] and current == [0]


FAULTY = """
#include <cstdio>
#include "cuda/block.cuh"
using namespace normfast::cuda;

__global__ void kernel(int fault, int* wrong) {
  __shared__ int seen[64];
  seen[threadIdx.x] = blockIdx.x + 1;
  if (fault == 0 || (fault == 2 && warp() == 0) || (fault == 3 && lane() == 0)) __syncthreads();
  *wrong += seen[63 - threadIdx.x] != blockIdx.x + 1;
}

int main() {
  for (int fault = 0; fault < 4; ++fault) try {
    int wrong = 0;
    launch(kernel, 2, 64, Launch{}, fault, &wrong);
    puts(wrong ? "stale" : "right");
  } catch (const std::logic_error& error) { puts(error.what()); }
}
"""


def test_the_emulation_exposes_a_missing_or_skipped_barrier(tmp_path):
    (tmp_path / "faulty.cu").write_text(FAULTY)
    compile_for_host([tmp_path / "faulty.cu"], tmp_path / "faulty")
    assert subprocess.check_output([tmp_path / "faulty"], text=True).splitlines() == [
        "right",
        "stale",
        "some warps skipped a barrier",
        "a warp's lanes parted at a shuffle or a barrier",
    ]
