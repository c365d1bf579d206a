"""`normfast.bench`."""

import os
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from normfast import storage
from normfast.benchmarks import generation, greedy, head, machine, peers, sampling
from normfast.benchmarks.config import BenchConfig
from normfast.benchmarks.subject import Subject
from normfast.benchmarks.timing import Workload, measure, using_threads
from normfast.ops import backend
from normfast.report.bench import FORMAT_VERSION, write_bench
from normfast.settings import configured_by
from normfast.version import __version__


def _described(model: str, rounds: int) -> dict[str, Any]:
    return {
        "model": model,
        "rounds": rounds,
        "machine": platform.machine(),
        **backend.select(torch.device("cpu")).describe(),
        "normfast": __version__,
        **{name: version(name) for name in ("torch", "transformers")},
        **dict.fromkeys(peers.PACKAGES, "not installed"),
        **peers.installed(),
    }


def _result(name: str, workload: Workload, rounds: int, limits: dict[str, float]) -> dict[str, Any]:
    """Time a workload. Its share of the limit is the machine's least time over normfast's time."""
    entries, share = measure(workload, rounds), None
    if ours := entries[0]["seconds"]:
        if workload.costs:  # a shared machine's rates drift, so they are the best seen so far
            limits |= {key: max(rate, limits[key]) for key, rate in machine.limits(1).items()}
            share = machine.least_seconds(workload.costs, limits) / ours["value"]
        else:
            share = next(
                (x["ratio"]["value"] for x in entries if x["is_limit"] and x["ratio"]), None
            )
    return {"workload": name, "entries": entries, "share_of_limit": share}


@configured_by(BenchConfig)
def bench(config: BenchConfig) -> dict[str, Any]:
    """Time normfast on the CPU, beside each peer that is installed and the machine's limits.

    Returns:
        What is written to `bench.json`.

    Raises:
        ValueError: a word in `only` matches no workload.

    Example:
        ```python
        record = normfast.bench("HuggingFaceTB/SmolLM2-135M-Instruct", only="chat")
        ```
    """
    only, rounds = config.only, config.rounds
    if config.output_dir is not None:
        storage.claim_empty(Path(config.output_dir))
    subject = Subject(os.fspath(config.model))
    parts = greedy, generation, sampling, head
    workloads = dict(x for part in parts for x in part.workloads(subject))
    words = [word.casefold() for word in ([only] if isinstance(only, str) else only)] or [""]
    for word in words:
        if not any(word in name for name in workloads):
            raise ValueError(f"no workload has {word!r} in its name: {'; '.join(workloads)}")

    with using_threads(config.threads), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        run, limits, results = _described(subject.name, rounds), machine.limits(rounds), []
        for name, build in workloads.items():
            if any(word in name for word in words):
                results.append(_result(name, build(), rounds, limits))
                if config.callback:
                    config.callback(results[-1])
    record = {"format_version": FORMAT_VERSION, "run": run, "limits": limits, "results": results}
    if config.output_dir is not None:
        write_bench(Path(config.output_dir), record)
    return record
