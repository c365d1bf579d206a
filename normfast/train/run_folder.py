"""A run's output folder, which one process holds and no other run overwrites."""

import json
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from normfast import storage
from normfast.evaluation.guards import History
from normfast.models.save import save_adapter, save_model
from normfast.notices import warn
from normfast.report.card import render_card
from normfast.report.record import write_report

_CONTENTS = (
    "checkpoint",
    "model",
    "adapter",
    "metrics.jsonl",
    "report.json",
    "report.html",
    "samples.csv",
)
_LIBRARIES = {"model": "transformers", "adapter": "peft"}  # that open each saved folder


def fresh_name() -> Path:
    return Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoint = path / "checkpoint" / "state.safetensors"
        self._metrics = path / "metrics.jsonl"

    @contextmanager
    def claimed(self, resume: bool) -> Iterator[None]:
        self.checkpoint.parent.mkdir(parents=True, exist_ok=True)
        with storage.exclusively(self.path, "run"):
            storage.discard_partial_writes(self.path)
            storage.discard_partial_writes(self.checkpoint.parent)
            self._require_free(resume)
            yield

    def _require_free(self, resume: bool) -> None:
        if self.checkpoint.exists():
            if not resume:
                raise FileExistsError(
                    f"{self.path} already holds a run: continue it with resume=True (--resume), "
                    "or choose another output_dir"
                )
            return
        for path in (self.path / name for name in _CONTENTS):
            if path.is_file() or any(path.glob("*")):
                raise FileExistsError(
                    f"{path} exists, with no checkpoint to resume from: choose another output_dir"
                )
        if resume:  # as after a kill during the first step
            warn(f"{self.path} has no checkpoint: starting from step 0")

    def write_metrics(self, history: History) -> None:
        storage.write_text(self._metrics, "".join(json.dumps(record) + "\n" for record in history))

    def append_metrics(self, record: Mapping[str, float]) -> None:
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")

    def _discard_older_report(self, steps: int) -> None:
        """Delete the report of an earlier step, which would stay if this evaluation failed."""
        path = self.path / "report.json"
        if path.is_file() and json.loads(path.read_text("utf-8"))["run"]["steps"] != steps:
            for name in ("report.html", "samples.csv", "report.json"):
                (self.path / name).unlink(missing_ok=True)

    def save(self, model: Any, adapter: Any, tokenizer: Any, report: Mapping[str, Any]) -> None:
        """Write `model/`, and `adapter/` if there is an adapter, each with its card."""
        for name, write, saved in (
            ("model", save_model, model),
            ("adapter", save_adapter, adapter),
        ):
            if saved is not None:
                with storage.atomic(self.path / name, replace_folder=True) as draft:
                    write(draft, saved, tokenizer)
                    storage.write_text(draft / "README.md", render_card(report, _LIBRARIES[name]))
        self._discard_older_report(report["run"]["steps"])

    def write_results(self, report: Mapping[str, Any], pairs: Sequence[Mapping[str, Any]]) -> None:
        """Write the report, and put its verdict in the cards."""
        for name, library in _LIBRARIES.items():
            if (self.path / name).is_dir():
                storage.write_text(self.path / name / "README.md", render_card(report, library))
        write_report(self.path, report, pairs)
