"""Time and memory at the usual size of each kind of work, and at ten times that size.

    python bench/growth.py

Each size has a process of its own. Its memory is what the work and its inputs add at their peak.
"""

import ctypes
import multiprocessing
from functools import partial
from pathlib import Path
from statistics import median

import torch
from rloo_step import peak_megabytes

import normfast
from normfast.benchmarks.subject import Subject
from normfast.benchmarks.timing import Entry, take_turns
from normfast.settings import MODEL

USUAL = {"rows": 64, "vocabulary": 50_257, "prompts": 8, "new tokens": 40}


def work(subject: Subject | None, sizes: dict[str, int]) -> dict[str, Entry]:
    if subject is None:  # the smaller logits fit in a cache, which a bare read shows
        logits = torch.randn(sizes["rows"], sizes["vocabulary"]).mul_(3)
        sample = partial(normfast.sample, logits, top_p=0.95)
        return {"normfast": Entry(sample), "a bare read": Entry(partial(logits.amax, -1))}
    ids = subject.prompts(sizes["prompts"], 24)
    settings = dict.fromkeys(["min_new_tokens", "max_new_tokens"], sizes["new tokens"])
    settings |= {"do_sample": True, "top_p": 0.95, "top_k": 0, "pad_token_id": 0}
    settings |= {"attention_mask": torch.ones_like(ids)}
    return {"normfast": Entry(partial(normfast.generate, subject.model, ids, **settings))}


def cost(name: str, factor: int) -> tuple[dict[str, float], float]:
    subject = Subject(MODEL) if name in ("prompts", "new tokens") else None
    take_turns(work(subject, dict.fromkeys(USUAL, 2)), 1)  # loads the code and the weights
    ctypes.CDLL(None).malloc_trim(0)  # or a small job would hide in the heap's free pages
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts afresh
    before = peak_megabytes()
    seconds = take_turns(work(subject, USUAL | {name: factor * USUAL[name]}), 3 if subject else 30)
    return {entry: median(times) for entry, times in seconds.items()}, peak_megabytes() - before


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name, size in USUAL.items():
            (seconds, memory), larger = (pool.apply(cost, (name, factor)) for factor in (1, 10))
            times = ", ".join(f"{x} {larger[0][x] / seconds[x]:.1f}× the time" for x in seconds)
            print(f"{name}, {size:,} to {10 * size:,}: {times}; {memory:.0f} to {larger[1]:.0f} MB")
