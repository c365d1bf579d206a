"""Prompts from strings, a table, or the starter set."""

import os
from collections.abc import Iterable
from pathlib import Path

from normfast.data.tables import Source, is_source, read_rows, text_cell

Prompts = Source | Iterable[str]

STARTER_TRAIN = Path(__file__).with_name("starter_train.txt")
STARTER_HELD_OUT = Path(__file__).with_name("starter_held_out.txt")


def load_prompts(source: Prompts, column: str | None = None, name: str = "prompts") -> list[str]:
    """A table's `column` (by default `prompt`, or else `text`), or the strings as they are."""
    # Not Path.exists, which raises on a long prompt.
    if isinstance(source, str | os.PathLike) and not os.path.exists(source):  # noqa: PTH110
        raise FileNotFoundError(
            f"{name}: there is no file {os.fspath(source)!r:.200}; give a file or a list of strings"
        )
    if is_source(source):
        names = (column,) if column else ("prompt", "prompts", "prompt.text", "text")
        return [text_cell(where, value, "prompt") for where, (value,) in read_rows(source, [names])]
    prompts = list(source)
    if not prompts:
        raise ValueError(f"{name} is empty")
    for index, prompt in enumerate(prompts):
        if not isinstance(prompt, str):
            raise ValueError(f"{name}[{index}]: the prompt must be text, got {prompt!r:.80}")
        text_cell(f"{name}[{index}]", prompt, "prompt")
    return prompts
