import sys
import warnings

import pytest

from normfast import cli


@pytest.fixture
def command(monkeypatch, capsys):
    """Run `normfast ...`, and return its exit status or message, its output and its errors."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["normfast", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped, warnings.catch_warnings():
            cli.main()
        return stopped.value.code, *capsys.readouterr()

    return run
