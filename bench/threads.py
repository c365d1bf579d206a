"""Greedy generation beside transformers, when there are more threads than free cores.

python bench/threads.py [--threads 8] [--busy 2]

`--busy` is the number of other processes that spin meanwhile.
"""

import argparse
import subprocess
import sys
from contextlib import ExitStack
from functools import partial

import numpy as np

import normfast
from normfast.benchmarks.config import BENCH_MODEL
from normfast.benchmarks.generation import new_tokens
from normfast.benchmarks.subject import Subject
from normfast.benchmarks.timing import Entry, take_turns, using_threads

ROUNDS, LENGTH, NEW = 3, 32, 32


def compare(subject: Subject, dtype: str, rows: int) -> None:
    model, ids = subject.in_dtype(dtype), subject.prompts(rows, LENGTH)
    call = partial(new_tokens, model=model, ids=ids, count=NEW, settings={})
    entries = {
        "ours": Entry(partial(call, normfast.generate)),
        "theirs": Entry(partial(call, type(model).generate)),
    }
    ours, theirs = take_turns(entries, ROUNDS).values()
    print(
        f"{dtype}, {rows} × {LENGTH} + {NEW}: {np.median(ours) / NEW * 1e3:.0f} ms a step, and "
        f"{np.median(theirs) / NEW * 1e3:.0f} under transformers: "
        f"{np.median(np.divide(theirs, ours)):.2f}×",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("--busy", type=int, default=2)
    options, subject = parser.parse_args(), Subject(BENCH_MODEL)
    with ExitStack() as stack, using_threads(options.threads):
        for _ in range(options.busy):
            spinning = subprocess.Popen([sys.executable, "-c", "while True: pass"])
            stack.callback(stack.enter_context(spinning).kill)
        for dtype, rows in (("bfloat16", 1), ("float32", 1), ("float32", 8)):
            compare(subject, dtype, rows)
