"""Well-known layouts: ShareGPT's conversations, Alpaca's instructions and MT-Bench's turns."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from normfast.data.columns import Columns, Row

CONVERSATIONS, INSTRUCTION, TURNS = "conversations", "instruction", "turns"

_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "assistant"), "assistant"),
    **dict.fromkeys(("observation", "tool"), "tool"),
    "system": "system",
}
_SPELLS_A_CHAT = re.compile(
    r"""\s*\[\s*\{.*?["'](role|from)["']:\s*["'](system|user|human)["']""", re.DOTALL
)


def _cells(row: Row) -> dict[str, Any]:
    """Return the row's cells that are not blank, under their names in lower case."""
    return {
        str(name).strip().casefold(): cell
        for name, cell in row.record.items()
        if cell is not None and (not isinstance(cell, str | list) or str(cell).strip(" \t\n[]"))
    }


def is_conversation(values: Sequence[Any]) -> bool:
    """Whether a list holds messages, in TRL's layout or ShareGPT's."""
    objects = (x.keys() for x in values if isinstance(x, Mapping))
    return any(keys >= {"role", "content"} or keys >= {"from", "value"} for keys in objects)


def require_one_request(row: Row) -> None:
    """Refuse a list of several strings, which as a prompt is a conversation without its answers."""
    value = row.values[0]
    is_list = isinstance(value, list | tuple | np.ndarray)
    several = is_list and len(value) > 1 and all(isinstance(x, str) for x in value)
    in_a_cell = row.column.casefold() == TURNS and not is_list and str(value)[:2] in ('["', "['")
    if several or in_a_cell:
        raise ValueError(
            f"{row.where}: {row.column!r} is a list of texts, and a row needs one text. "
            "If they are the turns of a conversation, keep the first, or write them as messages "
            "with the assistant's answers between them. If they are sentences, join them"
        )


def with_whole_text(row: Row, columns: Columns) -> Row:
    """Return the row with Alpaca's `input` after its `instruction`, and refuse several turns."""
    column, (text, *others) = row.column.casefold(), row.values
    if column == TURNS:
        require_one_request(row)
    if column != INSTRUCTION or not isinstance(text, str) or not text.strip():
        return row
    cells = _cells(row)
    name = "context" if "response" in cells and "input" not in cells else "input"  # as in Dolly
    if name not in cells or any(name == x.casefold() for aliases in columns for x in aliases):
        return row
    if not isinstance(cells[name], str | int | float):
        raise ValueError(f"{row.where}: the {name} must be text, got {cells[name]!r:.80}")
    return replace(row, values=(f"{text.rstrip()}\n\n{cells[name]}", *others))


def text_gives_the_answer(row: Row) -> bool:
    """Whether the row was read from Alpaca's `text`, which holds its instruction and its output."""
    if row.column.casefold() != "text" or not {INSTRUCTION, "output"} <= row.record.keys():
        return False
    parts = (row.record[name] or "" for name in (INSTRUCTION, "output"))
    return all(str(part).strip() in str(row.values[0]) for part in parts)


def _from_sharegpt(where: str, turn: Any) -> dict[str, Any]:
    if not isinstance(turn, Mapping) or not isinstance(turn.get("value"), str):
        raise ValueError(f"{where}: a ShareGPT turn needs a from and a value, got {turn!r:.80}")
    if (speaker := str(turn.get("from")).strip().casefold()) not in _ROLES:
        raise ValueError(f"{where}: a turn is from {speaker!r:.40}; use one of {', '.join(_ROLES)}")
    return {"role": _ROLES[speaker], "content": turn["value"]}


def with_messages(row: Row) -> Row:
    """Return a prompt's row, with ShareGPT's turns as messages that end before the last answer."""
    turns, *others = row.values
    if row.column.casefold() == INSTRUCTION and (left := {"system", "history"} & {*_cells(row)}):
        raise ValueError(
            f"{row.where}: an instruction is read as plain text, which has no place for this "
            f"row's {min(left)}: write the row as messages, or remove that column"
        )
    if isinstance(turns, str) and _SPELLS_A_CHAT.match(turns):
        try:
            turns = json.loads(turns)
        except json.JSONDecodeError as error:
            if error.msg == "Extra data":  # a text that begins by quoting a chat
                return row
            raise ValueError(
                f"{row.where}: the chat is not valid JSON ({error.msg}). If to_csv wrote it, in "
                "Python's notation, save the table as JSONL instead"
            ) from None
    if not isinstance(turns, list | tuple) or not any(
        isinstance(turn, Mapping) and turn.get("from") and not turn.get("role") for turn in turns
    ):
        return row
    messages = [_from_sharegpt(row.where, turn) for turn in turns]
    if not any(message["role"] == "user" for message in messages):
        raise ValueError(f"{row.where}: the conversation has no turn from the human")
    while messages[-1]["role"] == "assistant" and row.column.casefold() != "prompt":
        messages.pop()
    if (system := _cells(row).get("system")) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return replace(row, values=(messages, *others))
