"""`make gpu-check`: build, test and time the GPU back ends, offline, within ten minutes.

It uses the packages at hand. The results are one archive, OUTPUT_DIR/gpu-check.tar.gz, of a table
and each stage's log. It is written again every few seconds, so a check that is cut short still
leaves what it found. A stage that runs out of time is stopped, and the table says so.
"""

import argparse
import io
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).parents[2]
PYTEST = [sys.executable, "-m", "pytest", "-v", "--tb=short", "-m", "not full"]
PYTEST += ["--instant-tracebacks", "--no-summary"]
SPEED = [sys.executable, "bench/gpu/speed.py"]
DTYPES = ("bf16", "fp32", "fp16")
# The conformance suite in parts, so that several processes share Triton's compiling.
OPS = {f"ops in {dtype}": dtype for dtype in DTYPES}
OPS |= {f"{op} on any layout": f"test_fuzz and test_{op}" for op in ("sampling", "beam", "loss")}
OPS["other ops"] = "not " + " and not ".join(f"({keywords})" for keywords in OPS.values())
REHEARSAL_SECONDS = 3600
ARCHIVE, ARCHIVE_SECONDS = "gpu-check.tar.gz", 5
stopping = threading.Event()  # the check has been told to end


class Stage(NamedTuple):
    command: Sequence[str]
    environment: Mapping[str, str] = {}


class Phase(NamedTuple):
    stages: dict[str, Stage]
    deadline: float  # in seconds from the start of the check
    parallel: bool


def run(stage: Stage, log: Path, deadline: float) -> str:
    """Run a stage with its output in `log`, and return its verdict."""
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    environment |= {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path[1:]]), **stage.environment}
    if not shutil.which(stage.command[0]):
        return "not installed"
    if time.monotonic() >= deadline:
        return "OUT OF TIME"
    with log.open("wb") as file:
        process = subprocess.Popen(
            stage.command, cwd=ROOT, env=environment, stdout=file, stderr=file, process_group=0
        )
    try:
        while process.poll() is None:
            if stopping.wait(0.05):
                return "INTERRUPTED"
            if time.monotonic() >= deadline:
                return "OUT OF TIME"
        return "FAILED" if process.returncode else "passed"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def tests(rehearse: bool) -> dict[str, Stage]:
    """The most telling come first, in case there are fewer cores than stages."""
    stages = {"normfast info --check": Stage([sys.executable, "-m", "normfast", "info", "--check"])}
    on_device = [*PYTEST, "--device=pretend" if rehearse else "--device=cuda"]
    loops = [*on_device, "tests/gpu/test_loops.py", "tests/gpu/test_steering.py"]
    steps = [*on_device, "tests/gpu/test_kept_graphs.py", "tests/gpu/test_fused_step.py"]
    steps += ["tests/gpu/test_graphs.py"]
    for name in ("cuda", "triton"):
        if name == "cuda" or not rehearse:  # Triton's interpreter cannot run on the pretend GPU
            stages[f"{name}: generate and train"] = Stage([*loops, f"--device-backend={name}"])
            stages[f"{name}: kept and fused steps"] = Stage([*steps, f"--device-backend={name}"])
            kept = [*loops, f"--device-backend={name}", "-k", "training or learn or chat"]
            stages[f"{name}: train with kept graphs"] = Stage(
                kept, {"NORMFAST_CUDA_GRAPHS": "keep"}
            )
            launches = [*on_device, f"--backend={name}", "tests/gpu/test_launches.py"]
            stages[f"{name}: graphs and streams"] = Stage(launches)
        suite = [*PYTEST, "--effort=0.001"] if rehearse else on_device
        for part, keywords in OPS.items():
            command = [*suite, f"--backend={name}", "tests/ops", "-k", keywords]
            stages[f"{name}: {part}"] = Stage(command)
    stages["falling back from a fault"] = Stage([*on_device, "tests/gpu/test_first_use.py"])
    if not rehearse:  # torch keeps the compiled code on disk, so the timings need not wait for it
        stages = {"compile the peer": Stage([*SPEED, "compile_peer"])} | stages
    return stages


def timings(rehearse: bool) -> dict[str, Stage]:
    tiny = [*PYTEST, "--device=pretend", "tests/gpu/test_speed.py", "-k"]
    parts = ("sampling", "loss", "generate", "rl_step", "compiled_peer")
    return {f"timing: {x}": Stage([*(tiny if rehearse else SPEED), x]) for x in parts}


def sanitizers() -> dict[str, Stage]:
    sanitizer = ["compute-sanitizer", "--error-exitcode=1", "--kernel-name", "kns=normfast"]
    suite = [*PYTEST, "--device=cuda", "tests/ops", "--backend=cuda", "--effort=0.001"]
    exact_bounds = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    stages = {}
    for part, keywords in OPS.items():
        stages[f"memcheck: {part}"] = Stage([*sanitizer, *suite, "-k", keywords], exact_bounds)
    for tool in ("racecheck", "synccheck"):
        stages[tool] = Stage([*sanitizer, f"--tool={tool}", *suite, "-k", "bf16"])
    return stages


def phases(rehearse: bool) -> list[Phase]:
    build = {"build": Stage([sys.executable, "setup.py", "build_ext", "--inplace"])}
    planned = [
        Phase(build, 150, parallel=False),
        Phase(tests(rehearse), 350, parallel=True),
        Phase(timings(rehearse), 500, parallel=False),
    ]
    if rehearse:
        return [phase._replace(deadline=REHEARSAL_SECONDS) for phase in planned]
    return [*planned, Phase(sanitizers(), 585, parallel=True)]


class Table:
    """Every stage's verdict, and the timings so far, in `folder`/table.md."""

    def __init__(self, folder: Path, title: str, stages: Sequence[str]) -> None:
        self.path, self._title, self._lock = folder / "table.md", title, threading.Lock()
        self.archive = folder / ARCHIVE
        self.verdicts = dict.fromkeys(stages, "NOT RUN")
        self.logs = {x: folder / "logs" / (re.sub(r"\W+", "-", x) + ".txt") for x in stages}
        (folder / "logs").mkdir(parents=True, exist_ok=True)
        for log in self.logs.values():
            log.write_text("")
        self.record(stages[0], "NOT RUN")

    def record(self, stage: str, verdict: str) -> None:
        with self._lock:
            self.verdicts[stage] = verdict
            timed = (log for name, log in self.logs.items() if name.startswith("timing"))
            output = "\n".join(log.read_text("utf-8", errors="replace") for log in timed)
            lines = [
                *(self._title, "", "| Check | Result |", "| --- | --- |"),
                *(f"| {name} | {result} |" for name, result in self.verdicts.items()),
                *("", "| Work | By | Time | Over the first |", "| --- " * 4 + "|"),
                *(line for line in output.splitlines() if line.startswith("| ")),
            ]
            draft = self.path.with_suffix(".partial")
            draft.write_text("\n".join(lines) + "\n", encoding="utf-8")
            draft.replace(self.path)
        self.pack()

    def pack(self) -> None:
        """Write the archive of the table and of the logs as they stand, which may be growing."""
        with self._lock:
            draft = self.archive.with_suffix(".partial")
            with tarfile.open(draft, "w:gz", compresslevel=1) as archive:
                for path in (self.path, *self.logs.values()):
                    data = path.read_bytes()
                    entry = tarfile.TarInfo(f"gpu-check/{path.relative_to(self.path.parent)}")
                    entry.size, entry.mtime = len(data), time.time()
                    archive.addfile(entry, io.BytesIO(data))
            draft.replace(self.archive)


def main(folder: Path, rehearse: bool = False) -> bool:
    start, planned = time.monotonic(), phases(rehearse)
    device = "A rehearsal with no GPU" if rehearse else torch.cuda.get_device_name()
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "triton"))
    names = [name for phase in planned for name in phase.stages]
    table = Table(folder, f"{device}, CUDA {torch.version.cuda}, {versions}", names)

    def perform(name: str, phase: Phase) -> None:
        if stopping.is_set():
            return
        stage = phase.stages[name]
        if phase.parallel:
            stage = stage._replace(environment={"OMP_NUM_THREADS": "1", **stage.environment})
        table.record(name, "STARTED")
        table.record(name, run(stage, table.logs[name], start + phase.deadline))
        print(f"{time.monotonic() - start:4.0f} s  {name}: {table.verdicts[name]}", flush=True)

    for phase in planned:
        with ThreadPoolExecutor(os.cpu_count() if phase.parallel else 1) as pool:
            stages = [pool.submit(perform, name, phase) for name in phase.stages]
            while wait(stages, ARCHIVE_SECONDS).not_done:
                table.pack()
            for stage in stages:
                stage.result()
    print(f"\n{table.path.read_text('utf-8')}\nThis table and the logs are in {table.archive}")
    return set(table.verdicts.values()) <= {"passed", "not installed"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("--rehearse", action="store_true", help="run on the stand-ins for a GPU")
    options = parser.parse_args()
    if not options.rehearse and not torch.cuda.is_available():
        sys.exit("Error: torch finds no CUDA GPU. To rehearse without one, add ARGS=--rehearse")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: stopping.set())
    sys.exit(not main(options.output_dir, options.rehearse))
