"""The ops' tests, on kernels built with AddressSanitizer and UBSan."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.test_install import copy_source

FLAGS = "-g -fsanitize=address,undefined -fno-sanitize-recover=all"


def library(name):
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs GCC")
def test_the_ops_touch_only_their_own_memory_and_do_nothing_undefined(tmp_path):
    source = copy_source(tmp_path)
    building = {"CXX": "g++", "CXXFLAGS": FLAGS, "CUDACXX": "none"}
    building["CMAKE_ARGS"] = "-DCMAKE_CXX_FLAGS_RELEASE=-O1"
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site"]
    subprocess.run([*install, source], env=os.environ | building, check=True)
    (module,) = tmp_path.glob("site/normfast/_cpu.*")
    assert b"__asan_report" in module.read_bytes() and b"__ubsan_handle" in module.read_bytes()
    shutil.copy(module, source / "normfast")

    # Python is not built with the sanitizer, and never frees some of its memory.
    preloaded = {"LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}"}
    environment = os.environ | preloaded | {"ASAN_OPTIONS": "detect_leaks=0"}

    def python(*arguments):
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=source, env=environment, capture_output=True, text=True)

    overrun = "import normfast.ops.cpu as c, torch; x = torch.ones(99); c.Cpu()._kernels.linear("
    overrun += "m := (x.data_ptr(), 0, 1, 200, 200, 1), (m, 0, 0), None, c.matrix(x[None, :1]), 1)"
    assert "heap-buffer-overflow" in python("-c", overrun).stderr
    builds = [f"--backend={isa}" for isa in ("baseline", "avx2", "avx512")]
    chosen = ["-m", "not full", "-k", "not compile and not opcheck", "--effort=0.1"]
    done = python("-m", "pytest", "-q", "-s", "tests/ops", *chosen, *builds)
    assert not done.returncode, done.stdout[-3000:] + done.stderr[-6000:]
