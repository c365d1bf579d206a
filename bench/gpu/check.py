"""`make gpu-check`: build, test and time the GPU back ends, offline, within ten minutes.

    python bench/gpu/check.py OUTPUT_DIR

It uses the packages at hand, and writes table.md and log.txt. A stage that runs out of time is
stopped, and the table says so.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).parents[2]
BUILD_BY, TEST_BY, TIME_BY = 150, 380, 570  # seconds from the start
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "not full", "--device=cuda"]


class Stage(NamedTuple):
    command: Sequence[str]
    environment: Mapping[str, str] = {}


class Outcome(NamedTuple):
    verdict: str
    output: str


def run(stage: Stage, deadline: float) -> Outcome:
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", **stage.environment}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), *sys.path[1:]])
    if not shutil.which(stage.command[0]):
        return Outcome("not installed", "")
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            stage.command, cwd=ROOT, env=environment, stdout=log, stderr=log, process_group=0
        )
        try:
            verdict = "FAILED" if process.wait(max(0, deadline - time.monotonic())) else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            verdict = "OUT OF TIME"
        log.seek(0)
        return Outcome(verdict, log.read())


def tests() -> dict[str, Stage]:
    stages = {"normfast info --check": Stage([sys.executable, "-m", "normfast", "info", "--check"])}
    for name in ("cuda", "triton"):
        chosen = [*PYTEST, f"--backend={name}"]
        for dtype in ("fp32", "fp16", "bf16"):  # apart, since Triton compiles for each
            stages[f"{name}: ops in {dtype}"] = Stage([*chosen, "tests/ops", "-k", dtype])
        rest = "not fp32 and not fp16 and not bf16"
        stages[f"{name}: other ops"] = Stage([*chosen, "tests/ops", "-k", rest])
        stages[f"{name}: graphs and streams"] = Stage([*chosen, "tests/gpu/test_launches.py"])
        loops = [*PYTEST, "tests/gpu/test_loops.py", "tests/gpu/test_steering.py"]
        stages[f"{name}: generate and train"] = Stage(loops, {"NORMFAST_BACKEND": name})
    sanitizer = ["compute-sanitizer", "--error-exitcode=1", "--kernel-name", "kns=normfast"]
    suite = [*PYTEST, "tests/ops", "--backend=cuda", "--effort=0.001"]
    exact_bounds = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    stages["compute-sanitizer memcheck"] = Stage([*sanitizer, *suite], exact_bounds)
    for tool in ("racecheck", "synccheck"):
        command = [*sanitizer, f"--tool={tool}", *suite, "-k", "bf16"]
        stages[f"compute-sanitizer {tool}"] = Stage(command)
    return stages


def main(folder: Path) -> bool:
    start = time.monotonic()
    build = Stage([sys.executable, "setup.py", "build_ext", "--inplace"])
    outcomes = {"build": run(build, start + BUILD_BY)}
    stages = tests()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        shared = (
            s._replace(environment={"OMP_NUM_THREADS": "1", **s.environment})
            for s in stages.values()
        )
        outcomes |= zip(stages, pool.map(lambda s: run(s, start + TEST_BY), shared), strict=True)
    timings = []
    for part in ("sampling", "loss", "generate"):
        done = run(Stage([sys.executable, "bench/gpu/speed.py", part]), start + TIME_BY)
        outcomes[f"timing: {part}"] = done
        timings += [line for line in done.output.splitlines() if line.startswith("| ")]

    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "triton"))
    table = [
        *(f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}, {versions}", ""),
        *("| Check | Result |", "| --- | --- |"),
        *(f"| {name} | {outcome.verdict} |" for name, outcome in outcomes.items()),
        *("", "| Work, in bf16 | By | Time | Over the first |", "| --- | --- | --- | --- |"),
        *timings,
    ]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "log.txt").write_text("".join(f"## {k}\n{v.output}\n" for k, v in outcomes.items()))
    (folder / "table.md").write_text("\n".join(table) + "\n", encoding="utf-8")
    print(*table, f"\nThis table and the log are in {folder}", sep="\n")
    return all(outcome.verdict in ("passed", "not installed") for outcome in outcomes.values())


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit(
            "Error: torch finds no CUDA GPU. `make test` covers what can be tested without one"
        )
    sys.exit(not main(Path(sys.argv[1])))
