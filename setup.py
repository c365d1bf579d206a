"""Builds the native modules with CMake and ninja. The package's metadata is in pyproject.toml."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

NO_COMPILER = """normfast needs a C++17 compiler, and found none. Install one, or name it in CXX:
    Debian, Ubuntu: apt install g++ python3-dev
    Fedora, RHEL:   dnf install gcc-c++ python3-devel
    conda:          conda install cxx-compiler
    macOS:          xcode-select --install"""


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        compilers = shlex.split(os.environ.get("CXX", ""))[:1] or ["c++", "g++", "clang++"]
        if not any(map(shutil.which, compilers)):
            raise CompileError(NO_COMPILER)
        device = ext.name.removeprefix("normfast._")
        folder = Path(self.build_temp, device)
        configure = [
            "cmake",
            f"-S{Path(__file__).resolve().parent}",
            f"-B{folder}",
            f"-DNORMFAST_DEVICE={device}",
            "--fresh",  # pip's build tools move between runs, and CMake's cache remembers them
            "-GNinja",
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={Path(self.get_ext_fullpath(ext.name)).resolve().parent}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        for command in (configure, ["cmake", "--build", str(folder)]):
            if subprocess.run(command).returncode:
                raise CompileError(f"could not build {ext.name}: see CMake's output above")


modules = [Extension("normfast._cpu", sources=[])]
if shutil.which(os.environ.get("CUDACXX", "nvcc")):  # optional: Triton serves if this fails
    modules.append(Extension("normfast._cuda", sources=[], optional=True))
setup(ext_modules=modules, cmdclass={"build_ext": CMakeBuild})
