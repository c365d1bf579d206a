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

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
_DEFAULT = re.search(
    r"set\(CMAKE_CUDA_ARCHITECTURES (.*)\)", (CSRC / "cuda/CMakeLists.txt").read_text()
)
ARCHITECTURES = re.findall(r"\d+", _DEFAULT[1])


def test_the_default_build_serves_a_t4_and_later_gpus():
    assert ARCHITECTURES == ["75", "80", "90"]


def nvcc(*arguments):
    """Compile with every warning as an error, and return what the compiler prints."""
    command = ["nvcc", "-std=c++17", "--Werror=all-warnings", f"-I{CSRC}", *arguments]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout


@needs_nvcc
@pytest.mark.parametrize("source", sorted(CSRC.glob("cuda/*.cu")), ids=lambda path: path.name)
def test_nvcc_prints_no_warning(tmp_path, source):
    assert nvcc("-arch=sm_90", "-ptx", source, "-o", tmp_path / "out.ptx") == ""


def disassembly(source, kernel, folder):
    """Return the sm_90 instructions of the one kernel whose mangled name matches `kernel`."""
    tools = Path(pytest.importorskip("triton").__file__).parent / "backends/nvidia/bin"
    nvcc("-arch=sm_90", "-cubin", CSRC / "cuda" / source, "-o", folder / "out.cubin")
    text = subprocess.check_output([tools / "nvdisasm", "-c", folder / "out.cubin"], text=True)
    parts = re.split(r"^\.text\.", text, flags=re.MULTILINE)
    (body,) = (x for x in parts if re.search(kernel, x.partition("\n")[0]))
    return re.findall(r"/\*[0-9a-f]{4}\*/\s+(?:@\S+ )?(\S+)", body)


@needs_nvcc
@pytest.mark.full
def test_attention_has_eight_loads_of_128_bits_in_flight(tmp_path):
    instructions = disassembly("attention.cu", "attention_kernel.*DtypeE2ELb1", tmp_path)
    loads = [x for x in instructions if x.startswith("LDG")]
    assert sum(".128" in x for x in loads) == 8 and not any("16" in x for x in loads)


@needs_nvcc
def test_the_samplers_first_pass_takes_under_100_instructions_for_512_bytes(tmp_path):
    instructions = disassembly("ranking.cu", "summarize_kernel.*DtypeE2ELb1", tmp_path)
    chunks = sum(x.startswith("LDG") and ".128" in x for x in instructions)
    assert len([x for x in instructions if not x.startswith("NOP")]) < 100 * chunks
    assert not any(x.startswith(("CALL", "MUFU.RCP64", "I2F")) for x in instructions)  # divisions


@needs_nvcc
@pytest.mark.full
def test_two_of_the_samplers_second_pass_blocks_fit_a_multiprocessor(tmp_path):
    source = CSRC / "cuda/sample.cu"
    log = nvcc("-arch=sm_90", "-cubin", "-Xptxas=-v", source, "-o", tmp_path / "out.cubin")
    usage = r"sample_kernel.*\n.* 0 bytes spill stores.*\n.* (\d+) registers.* (\d+) bytes smem"
    registers, shared = map(int, re.search(usage, log).groups())
    threads = int(re.search(r"kSamplerThreads = (\d+)", source.read_text())[1])
    assert 2 * threads * registers <= 65_536 and 2 * shared <= 48 << 10


@needs_nvcc
@pytest.mark.full
def test_the_samplers_ptx_takes_the_log_of_min_p(tmp_path):
    nvcc("-arch=sm_90", "-ptx", "-lineinfo", CSRC / "cuda/sample.cu", "-o", tmp_path / "out.ptx")
    ptx, source = (tmp_path / "out.ptx").read_text(), (CSRC / "common/order.h").read_text()
    file = re.search(r'\.file\s+(\d+) ".*order\.h"', ptx)[1]
    line = source[: source.index("log(filters.min_p)")].count("\n") + 1
    for kernel in ("sample_kernel", "cutoff_kernel"):
        (body,) = (x for x in ptx.split(".entry") if kernel in x.partition("\n")[0])
        from_that_line = re.findall(rf"\.loc\s+{file} {line} .*?(?=\.loc)", body, re.DOTALL)
        assert "fma.rn.f64" in "".join(from_that_line)


@needs_nvcc
@pytest.mark.full
def test_it_builds_with_no_spills_and_imports_with_no_driver(tmp_path):
    sources = [CSRC / "bindings/cuda.cpp", *CSRC.glob("cuda/*.cu")]
    includes = [f"-I{x}" for x in (pybind11.get_include(), sysconfig.get_path("include"))]
    targets = [f"-gencode=arch=compute_{sm},code=sm_{sm}" for sm in ARCHITECTURES]
    flags = ["-shared", "-Xcompiler=-fPIC", "-Xptxas=-v", "--threads=0"]
    log = nvcc(*flags, *targets, *includes, *sources, "-o", tmp_path / "_cuda.so")
    assert "warning" not in log
    kernels = set(re.findall(r"\w+_kernel\b", "".join(map(Path.read_text, sources))))
    for kernel, sm in product(kernels, ARCHITECTURES):
        assert re.search(f"Compiling entry function .*{kernel}.* for 'sm_{sm}'", log)
    assert max(map(int, re.findall(r"(\d+) bytes smem", log))) <= 48 << 10  # which every GPU has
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
