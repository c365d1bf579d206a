"""Prompts from strings, chats, a table, or the starter set."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from normfast.data.chats import Messages, message_text, read_messages, template_arguments
from normfast.data.columns import OTHERS, Row
from normfast.data.tables import Source, is_source, read_rows
from normfast.data.text import text_cell

Prompts = Source | Iterable[str | Messages | Mapping[str, Any]]

STARTER_TRAIN = Path(__file__).with_name("starter_train.txt")
STARTER_HELD_OUT = Path(__file__).with_name("starter_held_out.txt")

_NAMES = ("prompt", "prompts", "prompt.text", "text", "messages")


class Prompt(str):
    """A prompt as reports show it, with its messages if it is a chat, and the rest of its row."""

    messages: Messages = ()
    template_arguments: Mapping[str, Any] = {}
    columns: Mapping[str, Any] = {}
    row: Mapping[str, Any] = {}  # its whole row, as it was read; empty if it came from no table
    where: str = "a prompt"  # its file and row, for error messages

    @classmethod
    def of(cls, content: str | Messages, columns: Mapping[str, Any] | None = None) -> Self:
        if isinstance(content, cls):
            return content
        if isinstance(content, str):
            prompt = cls(content)
        else:
            prompt = cls("\n".join(f"{turn['role']}: {message_text(turn)}" for turn in content))
            prompt.messages = content
        prompt.columns = columns or {}
        return prompt

    def continued(self, said: str) -> Self:
        """Return this prompt followed by the start of its completion."""
        if not said:
            return self
        turn = {"role": "assistant", "content": said}
        return self.of([*self.messages, turn] if self.messages else self + said, self.columns)

    def as_chat(self) -> Self:
        """Return this prompt if it is a chat, or else a chat in which the user says it."""
        if self.messages:
            return self
        chat = [{"role": "user", "content": str(self)}]
        return self.read(Row(self.where, (chat, self.columns), record=self.row))

    @classmethod
    def read(cls, row: Row) -> Self:
        """Check a row whose values are a prompt and the other columns."""
        where, (value, columns) = row
        messages = read_messages(where, value)
        prompt = cls.of(messages or text_cell(where, value, "prompt", strip=False), columns)
        prompt.where, prompt.row = where, row.record
        if messages:
            prompt.template_arguments = template_arguments(where, columns)
            # As in TRL, an assistant's turn that ends a `prompt` is the start of the answer.
            if messages[-1]["role"] == "assistant" and row.column.casefold() != "prompt":
                raise ValueError(
                    f"{where}: the chat ends with the assistant's answer: leave that out, or put "
                    "the chat in a column named prompt to have the answer continued"
                )
        return prompt


def _from_list(where: str, value: Any) -> Prompt:
    if isinstance(value, Prompt):
        return value
    if isinstance(value, str):  # never taken for JSON, as a table's cell may be
        prompt = Prompt.of(text_cell(where, value, "prompt", strip=False))
        prompt.where = where
        return prompt
    if not read_messages(where, value):
        raise ValueError(f"{where}: the prompt must be text or messages, got {value!r:.80}")
    return Prompt.read(Row(where, (value, {})))


def load_prompts(
    source: Prompts, column: str | None = None, name: str = "prompts", encoding: str | None = None
) -> list[Prompt]:
    """Read a table's `column` (by default `prompt`, or else `text`), or check a list of prompts."""
    # Not Path.exists, which raises on a long prompt.
    if isinstance(source, str | os.PathLike) and not os.path.exists(source):  # noqa: PTH110
        raise FileNotFoundError(
            f"{name}: there is no file {os.fspath(source)!r:.200}; give a file or a list of strings"
        )
    listed = None if is_source(source) else list(source)
    if listed == []:
        raise ValueError(f"{name} is empty")
    if listed is None or isinstance(listed[0], Mapping):
        columns = [(column,) if column else _NAMES, OTHERS]
        return list(map(Prompt.read, read_rows(listed or source, columns, encoding)))
    return [_from_list(f"{name}[{index}]", value) for index, value in enumerate(listed)]


def starter_prompts(path: Path = STARTER_TRAIN) -> list[Prompt]:
    return load_prompts(path, encoding="utf-8")
