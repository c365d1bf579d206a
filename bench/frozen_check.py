"""What it costs, in each call, to check that a model has not changed.

    python bench/frozen_check.py [MODEL]

A call of `generate` comes before each timing, so that the CPU's caches are as cold as in use.
"""

import sys
import time
from collections.abc import Callable
from statistics import median

import torch
from transformers import AutoModelForCausalLM

import normfast
from normfast.models.fingerprint import fingerprint
from normfast.models.ways import choose_way

MODEL, CALLS = "HuggingFaceTB/SmolLM2-135M-Instruct", 30


def milliseconds(check: Callable[[], object], before: Callable[[], object]) -> str:
    wall, cpu = [], []
    for _ in range(CALLS):
        before()
        start = time.perf_counter(), time.thread_time()
        check()
        wall.append(time.perf_counter() - start[0])
        cpu.append(time.thread_time() - start[1])
    return f"{1e3 * median(wall):.2f} ms, and {1e3 * median(cpu):.2f} ms of this thread's CPU time"


if __name__ == "__main__":
    name = sys.argv[1] if len(sys.argv) > 1 else MODEL
    model = normfast.patch(AutoModelForCausalLM.from_pretrained(name), frozen=True)
    ids = torch.arange(100, 132)[None]

    def call() -> None:
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=1)

    call()
    print(f"{name} in {model.dtype}, the median of {CALLS} calls")
    state = fingerprint(model)
    print("a frozen model's check:", milliseconds(lambda: fingerprint(model) == state, call))
    print("any model's choice of way:", milliseconds(lambda: choose_way(model), call))
