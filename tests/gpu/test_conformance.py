"""The suites for a GPU, without one. Each needs a process of its own, set up by conftest.py."""

import re
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.gpu.emulation import ROOT

full = pytest.mark.full
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="emulated only on Linux")


def assert_passes(at_least, *arguments):
    command = [sys.executable, "-m", "pytest", "-qx", "--tb=short", "-m", "not full", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
    assert int(re.findall(r"(\d+) passed", done.stdout)[-1]) >= at_least


@pytest.mark.parametrize("effort", [0.005, pytest.param(0.1, marks=full)])
def test_the_cuda_source_on_the_host(effort):
    assert_passes(220, "tests/ops", "--backend=cuda", f"--effort={effort}")


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
@pytest.mark.parametrize("part", ["quick", pytest.param("rest", marks=full)])
def test_triton_on_its_interpreter(part):
    """A row takes a tenth of a second, so the quick part has only bf16, and no long tests."""
    long = "follow or every_tie or extreme or a_view or a_bad_row or among_equals or 262403"
    quick = f"bf16 and not ({long})"
    chosen, at_least = (quick, 15) if part == "quick" else (f"not ({quick})", 180)
    assert_passes(at_least, "tests/ops", "--backend=triton", "--effort=0.001", "-k", chosen)


@full
def test_bad_rows_are_marked_on_a_pretend_gpu():
    arguments = ["--device=pretend", "--backend=cuda", "--effort=0.001"]
    assert_passes(200, "tests/ops", "tests/gpu", *arguments, "-k", "not autocast and not offsets")


@pytest.mark.parametrize("part", ["quick", pytest.param("rest", marks=full)])
def test_the_loops_on_a_pretend_gpu(part):
    names = ("loops", "kept_graphs", "fused_step", "speed", "steering", "graphs", "first_use")
    files = [f"tests/gpu/test_{name}.py" for name in names]
    long = "test_every_ or test_steering or test_more_weights or test_the_other_stages"
    slow = "raises or train or alarm or traced or fused_step or triton or fault or later_calls"
    long += f" or (test_first_use and ({slow})) or fused_without or test_kept_graphs"
    chosen, at_least = (f"not ({long})", 50) if part == "quick" else (long, 45)
    assert_passes(at_least, *files, "--device=pretend", "--device-backend=cuda", "-k", chosen)
