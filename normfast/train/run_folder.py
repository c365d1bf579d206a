"""A run's output folder, which one process holds and no other run overwrites."""

import json
import secrets
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from normfast import storage
from normfast.evaluation.guards import History
from normfast.models import resuming
from normfast.models.save import save_adapter, save_model
from normfast.report.card import render_card
from normfast.report.record import write_report

REPORT_FILES = ("report.html", "samples.csv", "report.json")
_CONTENTS = ("checkpoint", "model", "adapter", "metrics.jsonl", *REPORT_FILES)
_LIBRARIES = {"model": "transformers", "adapter": "peft"}  # that open each saved folder


def fresh_name() -> Path:
    return Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoint = path / "checkpoint" / "state.safetensors"
        self._metrics = path / "metrics.jsonl"

    def claimed(self, resume: bool) -> AbstractContextManager[None]:
        return resuming.claimed(self.checkpoint, resume, self._require_unused, self.path / ".lock")

    def _require_unused(self) -> None:
        for path in (self.path / name for name in _CONTENTS):
            if path.is_file() or any(path.glob("*")):
                raise FileExistsError(
                    f"{path} exists, with no checkpoint to resume from: choose another output_dir"
                )

    def holds(self, name: str) -> bool:
        """Whether a model's name is that of the run's folder, or of what it saved."""
        return Path(name).resolve() in {(self.path / x).resolve() for x in (".", *_LIBRARIES)}

    def reported(self, key: str) -> Any:
        """Return what the report says of the run, or None if it is absent or damaged."""
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            return json.loads((self.path / "report.json").read_bytes())["run"][key]
        return None

    def write_metrics(self, history: History) -> None:
        storage.write_text(self._metrics, "".join(json.dumps(record) + "\n" for record in history))

    def append_metrics(self, record: Mapping[str, float]) -> None:
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")

    def _discard_older_report(self, steps: int) -> None:
        """Delete the report of an earlier step, which would stay if this evaluation failed."""
        if self.reported("steps") != steps:
            for name in REPORT_FILES:
                (self.path / name).unlink(missing_ok=True)

    def save(self, model: Any, adapter: Any, tokenizer: Any, report: Mapping[str, Any]) -> None:
        """Write `model/`, and `adapter/` if there is an adapter, each with its card."""
        self._discard_older_report(report["run"]["steps"])
        for name, write, saved in (
            ("model", save_model, model),
            ("adapter", save_adapter, adapter),
        ):
            if saved is not None:
                with storage.atomic(self.path / name, replace_folder=True) as draft:
                    write(draft, saved, tokenizer)
                    storage.write_text(draft / "README.md", render_card(report, _LIBRARIES[name]))

    def write_results(self, report: Mapping[str, Any], pairs: Sequence[Mapping[str, Any]]) -> None:
        """Write the report, and put its verdict in the cards."""
        for name, library in _LIBRARIES.items():
            if (self.path / name).is_dir():
                storage.write_text(self.path / name / "README.md", render_card(report, library))
        write_report(self.path, report, pairs)
