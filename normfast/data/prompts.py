"""Prompts from strings, chats, a table, or the starter set."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from normfast.data import layouts
from normfast.data.chats import (
    Messages,
    message_text,
    prefill,
    read_messages,
    template_arguments,
    with_reply,
)
from normfast.data.columns import OTHERS, Row
from normfast.data.tables import Source, has_only_strings, is_source, read_rows
from normfast.data.text import text_cell

Prompts = Source | Iterable[str | Messages | Mapping[str, Any]]

STARTER_TRAIN = Path(__file__).with_name("starter_train.txt")
STARTER_HELD_OUT = Path(__file__).with_name("starter_held_out.txt")

_NAMES = (
    *("prompt", "prompts", "prompt.text", "text", "messages"),
    *(layouts.CONVERSATIONS, layouts.INSTRUCTION),
)
_SENTENCES = ("text", "sentence", "sentences")  # the columns in which a list is one prompt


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
        if not self.messages:
            return self.of(self + said, self.columns)
        turn = {"role": "assistant", "content": prefill(self.messages) + said}
        return self.of(with_reply(self.messages, turn), self.columns)

    def as_chat(self) -> Self:
        """Return this prompt if it is a chat, or else a chat in which the user says it."""
        if self.messages:
            return self
        chat = [{"role": "user", "content": str(self)}]
        return self.read(Row(self.where, (chat, self.columns), record=self.row))

    @classmethod
    def read(cls, row: Row) -> Self:
        """Check a row whose values are a prompt and the other columns."""
        where, (value, columns) = layouts.with_messages(row)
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
    row = layouts.with_messages(Row(where, (value, {})))
    if not read_messages(where, row.values[0]):
        raise ValueError(f"{where}: the prompt must be text or messages, got {value!r:.80}")
    return Prompt.read(row)


def _from_table(
    source: Source, column: str | None, encoding: str | None, lists_are_sentences: bool
) -> list[Prompt]:
    rows = read_rows(source, [(column,) if column else _NAMES, OTHERS], encoding)
    if not column and all(map(layouts.text_gives_the_answer, rows)):
        rows = read_rows(source, [(layouts.INSTRUCTION,), OTHERS], encoding)
    is_plain = has_only_strings(source)
    for row in rows:
        if not lists_are_sentences and row.column.casefold() not in _SENTENCES:
            layouts.require_one_request(row)
        if is_plain and row.values[0] == "```":
            raise ValueError(
                f"{row.where}: a code fence is not a prompt: delete it and any text around it"
            )
    return list(map(Prompt.read, rows))


def load_prompts(
    source: Prompts,
    column: str | None = None,
    name: str = "prompts",
    encoding: str | None = None,
    *,
    lists_are_sentences: bool = False,
) -> list[Prompt]:
    """Read a table's `column` (by default `prompt`, or else `text`), or check a list of prompts.

    A cell's list of several strings may be several requests, so it is joined into one text only in
    a column such as `sentences`, or if `lists_are_sentences`.
    """
    # Not Path.exists, which raises on a long prompt.
    if isinstance(source, str | os.PathLike) and not os.path.exists(source):  # noqa: PTH110
        raise FileNotFoundError(
            f"{name}: there is no file {os.fspath(source)!r:.200}; give a file or a list of strings"
        )
    listed = None if is_source(source) else list(source)
    if listed == []:
        raise ValueError(f"{name} is empty")
    if listed is None or isinstance(listed[0], Mapping):
        return _from_table(listed or source, column, encoding, lists_are_sentences)
    return [_from_list(f"{name}[{index}]", value) for index, value in enumerate(listed)]


def starter_prompts(path: Path = STARTER_TRAIN) -> list[Prompt]:
    return load_prompts(path, encoding="utf-8")
