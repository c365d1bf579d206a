"""The peak memory of a call of `generate`, beside that of its weights and its live KV cache.

    python bench/memory.py [MODEL]

Each workload has a process of its own. The memory of Python and its libraries is left out.
"""

import ctypes
import multiprocessing
import sys
from pathlib import Path

from rloo_step import peak_megabytes

import normfast
from normfast.benchmarks.config import BENCH_MODEL
from normfast.benchmarks.generation import new_tokens
from normfast.benchmarks.greedy import SIZES, Size
from normfast.benchmarks.subject import Subject


def megabytes(name: str, size: Size) -> tuple[float, float, float]:
    """Return the weights, the live cache, and all that the call adds to the weights."""
    subject = Subject(name)
    model, config = subject.own, subject.own.config
    model(subject.prompts(1, 1))  # reads the weights from their file
    normfast.sample(model.lm_head.weight[:1].float())  # and loads the kernels
    ctypes.CDLL(None).malloc_trim(0)  # or the call would hide in the heap's free pages
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts afresh
    before = peak_megabytes()
    new_tokens(normfast.generate, model, subject.prompts(*size[:2]), {"do_sample": False}, size.new)
    values = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    cache = size.prompts * (size.length + size.new - 1) * values * model.dtype.itemsize
    return (
        sum(x.nbytes for x in model.parameters()) / 2**20,
        cache / 2**20,
        peak_megabytes() - before,
    )


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for workload, size in SIZES.items():
            weights, cache, added = pool.apply(megabytes, ((*sys.argv, BENCH_MODEL)[1], size))
            spare = (added - cache) / (weights + cache)
            print(f"{workload}: {weights:.0f} + {cache:.0f} MiB, and {spare:.1%} more")
