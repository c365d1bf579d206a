"""`normfast.bench`."""

import os
import platform
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

import normfast
from normfast import storage
from normfast.arguments import require_integer
from normfast.benchmarks import generation, head, machine, peers, sampling
from normfast.benchmarks.subject import Subject
from normfast.benchmarks.timing import measure, using_threads
from normfast.ops import backend
from normfast.report.bench import FORMAT_VERSION, write_bench
from normfast.settings import BENCH_MODEL, BENCH_ROUNDS


def _described(model: str, rounds: int) -> dict[str, Any]:
    return {
        "model": model,
        "rounds": rounds,
        "machine": platform.machine(),
        **backend.select(torch.device("cpu")).describe(),
        "normfast": normfast.__version__,
        **{name: version(name) for name in ("torch", "transformers")},
        **dict.fromkeys(peers.PACKAGES, "not installed"),
        **peers.installed(),
    }


def bench(
    model: str | os.PathLike[str] = BENCH_MODEL,
    *,
    only: str | Sequence[str] = (),
    rounds: int = BENCH_ROUNDS,
    threads: int | None = None,
    output_dir: str | os.PathLike[str] | None = None,
    callback: Callable[[dict[str, Any]], object] | None = None,
) -> dict[str, Any]:
    """Time normfast on the CPU, beside each peer that is installed and the machine's limits.

    Args:
        model: a causal model or an encoder-decoder, as a hub name or a folder.
        only: keep the workloads whose names contain one of these, such as "sample" or "int8".
        rounds: how many turns each entry takes.
        threads: for every entry; by default torch's.
        output_dir: a new or empty folder, for the record, a table and a page of plots.
        callback: called with each workload's results as it ends.

    Returns:
        What is written to `bench.json`.
    """
    require_integer("rounds", rounds, 1)
    require_integer("threads", 1 if threads is None else threads, 1)
    if output_dir is not None:
        storage.claim_empty(Path(output_dir))
    subject = Subject(os.fspath(model))
    workloads = dict(x for part in (sampling, head, generation) for x in part.workloads(subject))
    words = [word.casefold() for word in ([only] if isinstance(only, str) else only)] or [""]
    for word in words:
        if not any(word in name for name in workloads):
            raise ValueError(f"no workload has {word!r} in its name: {'; '.join(workloads)}")

    with using_threads(threads), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        run, limits, results = _described(subject.name, rounds), machine.limits(rounds), []
        for name, build in workloads.items():
            if any(word in name for word in words):
                results.append({"workload": name, "entries": measure(build(), rounds)})
                if callback:
                    callback(results[-1])
    record = {"format_version": FORMAT_VERSION, "run": run, "limits": limits, "results": results}
    if output_dir is not None:
        write_bench(Path(output_dir), record)
    return record
