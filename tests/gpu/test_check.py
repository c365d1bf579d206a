"""`make gpu-check`'s driver, with stand-ins for its stages."""

import sys
import tarfile
import threading
import time

import pytest
import torch

from bench.gpu import check


def test_a_stage_passes_fails_runs_out_of_time_or_is_absent(tmp_path):
    log = tmp_path / "log.txt"

    def run(code, seconds=60):
        stage = check.Stage([sys.executable, "-c", code])
        return check.run(stage, log, time.monotonic() + seconds), log.read_text()

    assert run("print('fine')") == ("passed", "fine\n")
    assert run("exit('no')") == ("FAILED", "no\n")
    assert run("import time; time.sleep(600)", 0.1)[0] == "OUT OF TIME"
    assert check.run(check.Stage(["no-such-program"]), log, 0) == "not installed"


def test_a_traceback_is_in_the_log_though_pytest_is_killed(tmp_path):
    (tmp_path / "test_two.py").write_text(
        "import os\ndef test_fails(): raise KeyError('the ' + 'cause')\n"
        "def test_is_killed(): os.kill(os.getpid(), 9)\n"
    )
    stage = check.Stage([*check.PYTEST, "-p", "tests.conftest", str(tmp_path / "test_two.py")])
    assert check.run(stage, tmp_path / "log.txt", time.monotonic() + 120) == "FAILED"
    log = (tmp_path / "log.txt").read_text()
    assert "KeyError: 'the cause'" in log and log.rstrip().endswith("test_is_killed")


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setattr(check, "version", lambda _: "1")
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "A GPU")
    return lambda run: monkeypatch.setattr(check, "run", run)


def test_a_failure_is_in_the_table_and_the_timings_still_are(stand_in, tmp_path):
    @stand_in
    def _(stage, log, deadline):
        log.write_text(f"noise\n| {stage.command[-1]} |\n")
        return "FAILED" if "--tool=racecheck" in stage.command else "passed"

    assert not check.main(tmp_path)
    table = (tmp_path / "table.md").read_text()
    assert "| racecheck | FAILED |" in table and "noise" not in table
    assert table.endswith("| sampling |\n| loss |\n| generate |\n| rl_step |\n| compiled_peer |\n")
    assert "noise" in (tmp_path / "logs/racecheck.txt").read_text()


def test_the_table_is_on_disk_while_a_stage_runs(stand_in, tmp_path):
    tables = {}

    @stand_in
    def _(stage, log, deadline):
        tables[log.stem] = (tmp_path / "table.md").read_text()
        return "passed"

    assert check.main(tmp_path)
    for row in ("triton: other ops | passed", "timing: sampling | STARTED", "racecheck | NOT RUN"):
        assert f"| {row} |" in tables["timing-sampling"]


def archived(folder, name):
    with tarfile.open(folder / "gpu-check.tar.gz") as archive:
        return archive.extractfile(f"gpu-check/{name}").read().decode()


def test_the_results_are_one_archive_at_every_stage(stand_in, tmp_path):
    found = {}

    @stand_in
    def _(stage, log, deadline):
        log.write_text(f"the log of {log.stem}")
        found[log.stem] = archived(tmp_path, "logs/build.txt")  # all that a kill would leave
        return "passed"

    assert check.main(tmp_path)
    assert found["timing-loss"] == "the log of build"
    assert archived(tmp_path, "table.md") == (tmp_path / "table.md").read_text()
    assert archived(tmp_path, "logs/racecheck.txt") == "the log of racecheck"


def test_an_interrupted_check_ends_its_stage_and_archives_its_log(stand_in, monkeypatch, tmp_path):
    code = "import time; print('so far'); time.sleep(600)"
    stages = dict.fromkeys(["first", "second"], check.Stage([sys.executable, "-c", code]))
    monkeypatch.setattr(check, "phases", lambda _: [check.Phase(stages, 600, parallel=False)])
    monkeypatch.setattr(check, "stopping", threading.Event())
    monkeypatch.setattr(check, "ARCHIVE_SECONDS", 0.05)
    pack = check.Table.pack

    def pack_and_interrupt(table):
        pack(table)
        if archived(tmp_path, "logs/first.txt"):
            check.stopping.set()

    monkeypatch.setattr(check.Table, "pack", pack_and_interrupt)
    assert not check.main(tmp_path)
    assert "| first | INTERRUPTED |\n| second | NOT RUN |" in archived(tmp_path, "table.md")
    assert archived(tmp_path, "logs/first.txt").startswith("so far")
