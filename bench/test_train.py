"""One RLOO step beside TRL's."""

import json
import subprocess
import sys
from pathlib import Path
from statistics import fmean, median

import pytest


@pytest.mark.parametrize("entry", ["normfast", "trl"])
@pytest.mark.parametrize("trainable", ["last-block", "lora", "all"])
def test_rloo_step(benchmark, record, trainable, entry):
    command = [sys.executable, Path(__file__).with_name("rloo_step.py"), entry, trainable]
    benchmark.group = f"RLOO, {trainable}, the whole process"
    output = benchmark.pedantic(subprocess.check_output, (command,), rounds=1)
    figures = benchmark.extra_info["figures"] = json.loads(output.splitlines()[-1])
    assert fmean(figures["tokens"]) > 0.9 * 16 * 4 * 40  # a few rows sample an EOS
    step = median(figures["steps"])
    record(f"RLOO step, {trainable}", entry, seconds=step, megabytes=figures["megabytes"])
    own = step - median(figures["reward"])
    record(f"RLOO step, {trainable}, less the reward function", entry, seconds=own)
