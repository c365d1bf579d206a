"""`make gpu-check`'s driver, with stand-ins for its stages."""

import sys
import time

import torch

from bench.gpu import check


def test_a_stage_passes_fails_runs_out_of_time_or_is_absent():
    def run(code, seconds=60):
        return check.run(check.Stage([sys.executable, "-uc", code]), time.monotonic() + seconds)

    assert run("print('fine')") == ("passed", "fine\n")
    assert run("exit('no')") == ("FAILED", "no\n")
    assert run("import time; time.sleep(600)", 0.1).verdict == "OUT OF TIME"
    assert check.run(check.Stage(["no-such-program"]), 0).verdict == "not installed"


def test_a_failure_is_in_the_table_and_the_timings_still_are(monkeypatch, tmp_path):
    def run(stage, _):
        failed = "--tool=racecheck" in stage.command
        return check.Outcome("FAILED" if failed else "passed", f"noise\n| {stage.command[-1]} |\n")

    monkeypatch.setattr(check, "run", run)
    monkeypatch.setattr(check, "version", lambda _: "1")
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "A GPU")
    assert not check.main(tmp_path)
    table = (tmp_path / "table.md").read_text()
    assert "| compute-sanitizer racecheck | FAILED |" in table and "noise" not in table
    assert table.endswith("| sampling |\n| loss |\n| generate |\n")
    assert "noise" in (tmp_path / "log.txt").read_text()
