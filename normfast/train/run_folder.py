"""A run's output folder, which one process holds and no other run overwrites."""

import json
import secrets
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from normfast import pretrained, storage
from normfast.report.card import render_card
from normfast.train.objectives import History

_CONTENTS = (
    "checkpoint",
    "model",
    "adapter",
    "metrics.jsonl",
    "report.json",
    "report.html",
    "samples.csv",
)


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
            warnings.warn(f"{self.path} has no checkpoint: starting from step 0", stacklevel=2)

    def write_metrics(self, history: History) -> None:
        storage.write_text(self._metrics, "".join(json.dumps(record) + "\n" for record in history))

    def append_metrics(self, record: Mapping[str, float]) -> None:
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")

    def save_adapter(self, adapter: Any, report: Mapping[str, Any]) -> None:
        with storage.atomic(self.path / "adapter", replace_folder=True) as draft:
            adapter.save_pretrained(draft, save_embedding_layers=False)
            (draft / "README.md").write_text(render_card(report, "peft"), encoding="utf-8")

    def save_model(self, model: Any, tokenizer: Any, report: Mapping[str, Any]) -> None:
        with storage.atomic(self.path / "model", replace_folder=True) as draft:
            pretrained.save(draft, model, tokenizer)
            (draft / "README.md").write_text(render_card(report, "transformers"), encoding="utf-8")
