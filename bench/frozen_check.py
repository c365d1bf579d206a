"""What it costs, in each call, to check that a model has not changed.

    python bench/frozen_check.py [MODEL]

The checks are timed inside calls of `generate`, so that the CPU's caches are as cold as in use.
"""

import sys
import time
from collections import defaultdict
from statistics import median
from types import ModuleType
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import normfast
from normfast.decoding import frozen
from normfast.hf import generate

MODEL, CALLS = "HuggingFaceTB/SmolLM2-135M-Instruct", 50
seconds: dict[str, list[tuple[float, float]]] = defaultdict(list)


def record_times(owner: ModuleType | type, name: str, title: str) -> None:
    function = getattr(owner, name)

    def timed(*args: Any, **kwargs: Any) -> Any:
        wall, cpu = time.perf_counter(), time.thread_time()
        result = function(*args, **kwargs)
        seconds[title].append((time.perf_counter() - wall, time.thread_time() - cpu))
        return result

    setattr(owner, name, timed)


if __name__ == "__main__":
    name = sys.argv[1] if len(sys.argv) > 1 else MODEL
    model = normfast.patch(AutoModelForCausalLM.from_pretrained(name), frozen=True)
    record_times(frozen.Frozen, "_current", "a frozen model's check")
    record_times(generate, "choose_way", "any model's choice of way")
    record_times(normfast, "generate", "the whole call, for one token after a known prompt")
    ids = torch.arange(100, 132)[None]
    for _ in range(CALLS):
        normfast.generate(model, ids, attention_mask=torch.ones_like(ids), max_new_tokens=1)
    print(f"{name} in {model.dtype}, the median of {CALLS} calls")
    for title, times in seconds.items():
        wall, cpu = (1e3 * median(x) for x in zip(*times, strict=True))
        print(f"{title}: {wall:.2f} ms, or {cpu:.2f} ms of the calling thread's CPU time")
