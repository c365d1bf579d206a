"""One RLOO step beside TRL's."""

import json
import subprocess
import sys
from pathlib import Path
from statistics import fmean, median

import pytest


@pytest.mark.parametrize("entry", ["normfast", "trl"])
def test_rloo_step(benchmark, record, entry):
    command = [sys.executable, Path(__file__).with_name("rloo_step.py"), entry]
    benchmark.group = "RLOO, the whole process"
    output = benchmark.pedantic(subprocess.check_output, (command,), rounds=1)
    figures = benchmark.extra_info["figures"] = json.loads(output.splitlines()[-1])
    assert fmean(figures["tokens"]) > 0.9 * 16 * 4 * 40  # a few rows sample an EOS
    step = median(figures["steps"])
    record("RLOO step", entry, seconds=step, megabytes=figures["megabytes"])
    record("RLOO step, less the reward function", entry, seconds=step - median(figures["reward"]))
