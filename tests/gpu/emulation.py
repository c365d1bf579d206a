"""csrc/cuda's own source, compiled for the host against host/, in the place of `normfast._cuda`."""

import hashlib
import importlib.util
import subprocess
import sys
import sysconfig
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pybind11
import torch

from normfast import storage

ROOT = Path(__file__).parents[2]
CSRC, HOST = ROOT / "csrc", Path(__file__).with_name("host")


def compile_for_host(sources, output, *flags):
    # The fibers jump between stacks, which a fortified longjmp refuses.
    common = ["-std=c++17", "-O2", "-U_FORTIFY_SOURCE", f"-I{HOST}", f"-I{CSRC}", "-x", "c++"]
    subprocess.run(["g++", *common, *flags, *sources, "-o", output], check=True)


def build():
    inputs = sorted(path for folder in (CSRC, HOST) for path in folder.rglob("*.*"))
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, inputs))).hexdigest()[:16]
    path = ROOT / "build" / "host" / (digest + sysconfig.get_config_var("EXT_SUFFIX"))
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        includes = (f"-I{x}" for x in (pybind11.get_include(), sysconfig.get_path("include")))
        sources = [CSRC / "bindings/cuda.cpp", *CSRC.glob("cuda/*.cu")]
        with storage.atomic(path) as draft:
            compile_for_host(sources, draft, "-shared", "-fPIC", "-fvisibility=hidden", *includes)
    return path


def install():
    spec = importlib.util.spec_from_file_location("normfast._cuda", build())
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    torch.cuda.device = lambda _: nullcontext()
    torch.cuda.current_stream = lambda _=None: SimpleNamespace(cuda_stream=0)
