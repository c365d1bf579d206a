"""A study's texts, the people's and each method's, made on demand and kept on disk."""

import json
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from normfast import storage
from normfast.decoding.seeds import evaluation_seeds
from normfast.report.progress import stage
from normfast.studies.methods import Method
from normfast.studies.tracing import Trace, Tracer

FORMAT_VERSION = 1


def cut_windows(documents: Sequence[list[int]], size: int, seed: int) -> list[list[int]]:
    """Return every whole window, none overlapping, in a random order."""
    windows = [ids[i : i + size] for ids in documents for i in range(0, len(ids) - size + 1, size)]
    if len(windows) < 2:
        raise ValueError(
            f"the human text gives {len(windows)} windows of {size} tokens, and a study needs at "
            f"least 2. Its longest text has {max(map(len, documents))} tokens: give longer texts, "
            "one in each row, or lower prompt_tokens and new_tokens"
        )
    return random.Random(seed).sample(windows, len(windows))


def _read(path: Path) -> dict[str, Any]:
    return storage.parse_versioned(path.read_text(encoding="utf-8"), FORMAT_VERSION, path)


@contextmanager
def claimed(folder: Path, identity: dict[str, Any]) -> Iterator[None]:
    """Hold `folder`, which is new, or is that of a study whose texts have the same `identity`."""
    record = folder / "traces" / "settings.json"
    record.parent.mkdir(parents=True, exist_ok=True)
    with storage.exclusively(folder, "study"):
        if not record.exists():
            storage.write_json(record, {"format_version": FORMAT_VERSION, **identity})
        elif changed := [key for key, value in identity.items() if _read(record).get(key) != value]:
            raise ValueError(
                f"the study in {folder} has another {' and '.join(changed)}: "
                "restore that, or choose another output_dir"
            )
        for path in (folder, record.parent):
            storage.discard_partial_writes(path)
        yield


def require_free(folder: Path, resume: bool) -> None:
    if not (folder / "traces").is_dir():
        storage.require_empty(folder)
    elif not resume:
        raise FileExistsError(
            f"{folder} already holds a study: continue it with resume=True (--resume), "
            "or choose another output_dir"
        )


@dataclass(frozen=True, kw_only=True)
class Corpus:
    """Text i of every method has prompt i and one seed, so a longer list extends a shorter one."""

    tracer: Tracer
    prompts: list[list[int]]
    continuations: list[list[int]]
    folder: Path
    seed: int
    batch_size: int
    progress: bool

    def _kept(
        self, name: str, count: int, size: int, make: Callable[[slice], list[Trace]], tag: str = ""
    ) -> list[Trace]:
        path, count = self.folder / "traces" / f"{name}{tag}.json", min(count, len(self.prompts))
        traces: list[Trace] = _read(path)["traces"] if path.exists() else []
        while len(traces) < count:
            traces += make(slice(len(traces), min(len(traces) + size, count)))
            record = {"format_version": FORMAT_VERSION, "traces": traces}
            storage.write_text(path, json.dumps(record, allow_nan=False))
            stage(f"{name}: {len(traces)} of {count} texts", self.progress)
        return traces[:count]

    def human(self, methods: Sequence[Method], count: int) -> list[Trace]:
        """Return the human traces, with their probabilities under each method that samples."""
        samplers = sorted((method for method in methods if method.is_random), key=str)
        return self._kept(
            "human",
            count,
            self.batch_size,
            lambda x: self.tracer.read(self.prompts[x], self.continuations[x], samplers, True),
            tag=f"-{storage.digest(list(map(str, samplers)))[:8]}",
        )

    def written(self, method: Method, count: int) -> list[Trace]:
        seeds = evaluation_seeds(self.seed, len(self.prompts), 1)[:, 0]
        return self._kept(
            str(method),
            count,
            max(1, self.batch_size // method.beams),
            lambda x: self.tracer.write(self.prompts[x], seeds[x], method),
        )
