"""A pytest plugin that counts the variants which Triton would compile for the tests that run.

Each launch of a CPU kernel is first made on the Triton back end, which compiles and runs nothing.
"""

from collections import defaultdict
from contextlib import nullcontext
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from normfast.ops.native import Native
from normfast.ops.triton import Triton

VARIANTS = defaultdict(set)


def absent_gpu(sm):
    """A driver for Triton that is enough to compile with."""
    return SimpleNamespace(
        get_current_device=lambda: sm,  # Triton keeps a cache for each device
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", sm, 32),
    )


def _record(*, key, fn, **_):
    VARIANTS[fn.name].add(str(key))
    return True  # which tells Triton to go no further


def _on_both(name):
    native = getattr(Native, name)

    def launch(self, *arguments):
        getattr(Triton(), name)(*arguments)
        return native(self, *arguments)

    return launch


def pytest_configure():
    triton.runtime.driver._active = absent_gpu(90)
    triton.knobs.runtime.jit_cache_hook = _record
    torch.cuda.device = lambda _: nullcontext()
    for name in Triton.__base__.__abstractmethods__:
        setattr(Native, name, _on_both(name))


def pytest_terminal_summary(terminalreporter):
    counts = {name: len(keys) for name, keys in VARIANTS.items()}
    terminalreporter.write_line(f"{sum(counts.values())} Triton variants: {counts}")
