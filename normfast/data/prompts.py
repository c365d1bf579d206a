"""Prompts from strings, chats, a table, or the starter set."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np

from normfast.data.columns import OTHERS
from normfast.data.tables import Source, is_source, read_rows, text_cell

Messages = Sequence[Mapping[str, Any]]
Prompts = Source | Iterable[str | Messages | Mapping[str, Any]]

STARTER_TRAIN = Path(__file__).with_name("starter_train.txt")
STARTER_HELD_OUT = Path(__file__).with_name("starter_held_out.txt")

_NAMES = ("prompt", "prompts", "prompt.text", "text", "messages")


class Prompt(str):
    """A prompt as reports show it, with its messages if it is a chat, and the rest of its row."""

    messages: Messages = ()
    columns: Mapping[str, Any] = {}

    @classmethod
    def of(cls, content: str | Messages, columns: Mapping[str, Any] | None = None) -> Self:
        if isinstance(content, cls):
            return content
        if isinstance(content, str):
            prompt = cls(content)
        else:
            prompt = cls("\n".join(f"{turn['role']}: {turn['content']}" for turn in content))
            prompt.messages = content
        prompt.columns = columns or {}
        return prompt

    def continued(self, said: str) -> Self:
        """With the start of its completion."""
        if not said:
            return self
        turn = {"role": "assistant", "content": said}
        return self.of([*self.messages, turn] if self.messages else self + said, self.columns)


def _chat(where: str, value: Any) -> Messages | None:
    """`value` as messages, if it is a list of them, or such a list in JSON, as a CSV cell holds."""
    if isinstance(value, str) and value.lstrip().startswith("[{"):
        with suppress(json.JSONDecodeError):
            value = json.loads(value)
    turns = list(value) if isinstance(value, list | tuple | np.ndarray) else []
    if not any(isinstance(turn, Mapping) for turn in turns):
        return None
    for turn in turns:
        if not isinstance(turn, Mapping) or not all(
            isinstance(turn.get(key), str) for key in ("role", "content")
        ):
            raise ValueError(
                f"{where}: a message needs a role and a text content, got {turn!r:.80}"
            )
    turns = [{**turn, "role": turn["role"].strip().lower()} for turn in turns]
    if turns[-1]["role"] == "assistant":
        raise ValueError(f"{where}: the chat ends with the assistant's answer: leave that out")
    return turns


def load_prompts(source: Prompts, column: str | None = None, name: str = "prompts") -> list[Prompt]:
    """A table's `column` (by default `prompt`, or else `text`), or the strings as they are."""
    # Not Path.exists, which raises on a long prompt.
    if isinstance(source, str | os.PathLike) and not os.path.exists(source):  # noqa: PTH110
        raise FileNotFoundError(
            f"{name}: there is no file {os.fspath(source)!r:.200}; give a file or a list of strings"
        )
    listed = None if is_source(source) else list(source)
    if listed == []:
        raise ValueError(f"{name} is empty")
    if listed is None or isinstance(listed[0], Mapping):
        rows = read_rows(listed or source, [(column,) if column else _NAMES, OTHERS])
        return [
            Prompt.of(_chat(where, value) or text_cell(where, value, "prompt"), others)
            for where, (value, others) in rows
        ]
    prompts = []
    for index, value in enumerate(listed):
        where = f"{name}[{index}]"
        if isinstance(value, str):
            text_cell(where, value, "prompt")
            prompts.append(Prompt.of(value))
        elif messages := _chat(where, value):
            prompts.append(Prompt.of(messages))
        else:
            raise ValueError(f"{where}: the prompt must be text or messages, got {value!r:.80}")
    return prompts
