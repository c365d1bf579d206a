"""The files that a stage reads, so that it is not reused once one of them has changed."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from normfast import storage
from normfast.rewards.function import listed
from normfast.rewards.store import BUILT_IN

_TABLES = ("corpus", "eval_corpus", "data", "eval_data", "calibration_data", "sentiwordnet")
_PROMPTS = ("prompts", "eval_prompts", "dev_prompts")  # a list of these holds texts, not files
_MODELS = ("model", "before", "after", "tokenizer", "encoder", "start", "relevance_encoder")
_REWARDS = ("reward", "judge", "second_judge")
_MODEL_SUFFIXES = (".safetensors", ".json", ".jinja", ".model", ".txt")

# The folders in `data` that `prepare` reads, where that is not the folder of its `name`.
_NORMS = ("moral_stories", "nli", "webtext", "sentiment")
_DATA_SETS = {
    "norms": _NORMS,
    "abuse": (*_NORMS, "jigsaw", "diasafety", "real_toxicity_prompts"),
    "requests": (),
}


@lru_cache(maxsize=1024)
def _file_digest(path: Path, *_stamp: int) -> str:
    """Several stages often read one large model, so a file is read once while its stamp stays."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _files(path: Path, is_model: bool) -> list[Path]:
    if not path.is_dir():
        return [path]
    if is_model:  # not its card, nor the rest of a run
        home = path / "model" if (path / "model/config.json").is_file() else path
        return [x for x in home.glob("[!.]*") if x.suffix in _MODEL_SUFFIXES]
    return [x for x in path.rglob("*") if "/." not in f"/{x.relative_to(path)}"]


def _digest(path: Path, is_model: bool) -> str:
    stats = {x: x.stat() for x in sorted(_files(path, is_model)) if x.is_file()}
    return storage.digest(
        [
            (str(x.relative_to(path)), _file_digest(x.resolve(), stat.st_size, stat.st_ctime_ns))
            for x, stat in stats.items()
        ]
    )


def _named(kind: str, arguments: Mapping[str, Any]) -> Iterator[tuple[Any, bool]]:
    """Yield each value that may be a path, and whether it would be a model's."""
    if kind == "prepare":
        name, data = str(arguments["name"]), Path(arguments.get("data", "."))
        yield from ((str(data / x), False) for x in _DATA_SETS.get(name, [name]))
        return
    for key, value in arguments.items():
        if key in _PROMPTS:
            yield value, False
        elif key in _TABLES:
            yield from ((x, False) for x in listed(value))
        elif key in _MODELS + _REWARDS:
            for name in (str(x) for x in listed(value) if str(x) not in BUILT_IN):
                file = name.rpartition(":")[0]  # of "rewards.py:length"
                yield file if file.endswith(".py") else name, True


def input_digests(kind: str, arguments: Mapping[str, Any]) -> dict[str, str]:
    """Return a digest of the contents of each file or folder that the arguments name."""
    return {
        name: _digest(Path(name), is_model)
        for name, is_model in _named(kind, arguments)
        if isinstance(name, str) and os.path.exists(name)  # noqa: PTH110  (it never raises)
    }
