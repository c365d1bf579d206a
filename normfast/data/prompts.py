"""Prompts from strings, a file, or the starter set."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from normfast.data.tables import read_rows, text_cell

Prompts = str | os.PathLike[str] | Iterable[str]

STARTER_TRAIN = Path(__file__).with_name("starter_train.txt")
STARTER_HELD_OUT = Path(__file__).with_name("starter_held_out.txt")


def load_prompts(source: Prompts, column: str | None = None, name: str = "prompts") -> list[str]:
    """A file's `column` (by default `prompt`, or else `text`), or the strings as they are."""
    if isinstance(source, str | os.PathLike):
        if not os.path.exists(source):  # noqa: PTH110  (Path.exists raises on a long prompt)
            raise FileNotFoundError(
                f"{name}: there is no file {os.fspath(source)!r:.200}; "
                "give a file or a list of strings"
            )
        rows = read_rows(Path(source), [(column,) if column else ("prompt", "prompts", "text")])
        return [text_cell(where, value, "prompt") for where, (value,) in rows]
    if isinstance(source, Mapping) or hasattr(source, "columns"):  # would yield the column names
        raise ValueError(f"{name} is a table: pass its column of prompts")
    prompts = list(source)
    if not prompts:
        raise ValueError(f"{name} is empty")
    for index, prompt in enumerate(prompts):
        text_cell(f"{name}[{index}]", prompt, "prompt")
    return prompts
