import io
import sys

from normfast.report import progress
from tests import tiny


class Pipe(io.StringIO):
    flushed = ""

    def flush(self):
        self.flushed = self.getvalue()


def test_piped_training_has_a_flushed_line_for_each_stage_and_step(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stderr", pipe := Pipe())
    latest = []

    def look(record):
        latest.append(pipe.flushed.rstrip().rpartition("\n")[2].partition("  ")[0])

    tiny.train(tmp_path, steps=2, eval_samples=1, progress=True, callback=look)
    assert latest == ["Training 1/2", "Training 2/2"]
    stages = ["Loading", "Training", "Saving", "Evaluating", "Writing"]
    firsts = dict.fromkeys(line.partition(" ")[0] for line in pipe.flushed.splitlines())
    assert [word for word in firsts if word in stages] == stages


def test_any_long_loop_has_a_line_for_each_item_unless_progress_is_off(capsys):
    for show in (True, False):
        assert list(progress.track("ab", "Reading", show)) == ["a", "b"]
    assert capsys.readouterr() == ("", "Reading 0/2\nReading 1/2\nReading 2/2\n")


def test_a_terminal_gets_a_bar(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    list(progress.track("ab", "Reading", True))
    assert "━" in capsys.readouterr().err
