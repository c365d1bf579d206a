"""Beam search in int8 beside CTranslate2's, which `normfast bench` finds too inexact to time."""

from statistics import median

from normfast.benchmarks import generation
from normfast.benchmarks.config import BENCH_ROUNDS
from normfast.benchmarks.subject import Subject
from normfast.benchmarks.timing import take_turns

NAME = "generate in int8, 4 prompts × 8 beams"


def test_int8_beams(record):
    subject = Subject("openai-community/gpt2")
    workload = dict(generation.workloads(subject))[NAME]()
    found = {name: entry.run(*entry.prepare()) for name, entry in workload.entries.items()}
    assert workload.is_right(found["normfast"])
    assert found["CTranslate2"].shape == found["normfast"].shape
    for name, seconds in take_turns(workload.entries, BENCH_ROUNDS).items():
        score = generation.mean_logprob(subject, subject.prompts(4, 24), found[name])
        record(NAME, f"{name}, score {score:.2f}", seconds=median(seconds))
