"""Chats in TRL's conversational format: the messages, and the row's arguments for the template."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from normfast.data.columnar import Struct
from normfast.data.text import require_unicode

Messages = Sequence[Mapping[str, Any]]


def as_written(value: Any) -> Any:
    """Return `value` without the nulls that a columnar table adds.

    A message's null content is its own.
    """
    if isinstance(value, list | tuple | np.ndarray):
        return [as_written(x) for x in value]
    if not isinstance(value, Mapping):
        return value
    padded, own = isinstance(value, Struct), "content" if value.get("role") else None
    return {k: as_written(x) for k, x in value.items() if x is not None or not padded or k == own}


def _parsed(value: Any) -> Any:
    """Return a list or an object, which a CSV cell holds as JSON."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(json.JSONDecodeError):
            return json.loads(value)
    return as_written(value)


def _require_unicode(where: str, value: object) -> None:
    require_unicode(where, json.dumps(value, ensure_ascii=False, default=str), "chat")


def message_text(message: Mapping[str, Any]) -> str:
    """Return the text of a message, whose content is a string, a list of text parts, or null."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def prefill(messages: Messages) -> str:
    """Return the start of the answer, if the chat ends with a turn of the assistant's."""
    return message_text(messages[-1]) if messages[-1]["role"] == "assistant" else ""


def with_reply(messages: Messages, reply: Mapping[str, Any]) -> Messages:
    """Return a chat followed by the assistant's `reply`, which is one turn with any prefill.

    A reply that was parsed under a `response_template` already begins with the prefill.
    """
    if messages[-1]["role"] != "assistant":
        return [*messages, reply]
    begun = prefill(messages)
    content = begun + message_text(reply).removeprefix(begun)
    return [*messages[:-1], {**messages[-1], **reply, "content": content}]


def _is_message(turn: Any) -> bool:
    if not isinstance(turn, Mapping) or not isinstance(turn.get("role"), str):
        return False
    if isinstance(content := turn.get("content"), list):
        return all(isinstance(x, Mapping) and isinstance(x.get("text"), str) for x in content)
    return isinstance(content, str) or (content is None and bool(turn.get("tool_calls")))


def read_messages(where: str, value: Any) -> Messages | None:
    """Return `value` as checked messages, or None if it is no chat."""
    turns = _parsed(value)
    if not isinstance(turns, list) or not any(isinstance(turn, Mapping) for turn in turns):
        return None
    for turn in turns:
        if not _is_message(turn):
            raise ValueError(
                f"{where}: a message needs a role and a text content, or tool_calls, "
                f"got {turn!r:.80}"
            )
    _require_unicode(where, turns)
    return [{**turn, "role": turn["role"].strip().lower()} for turn in turns]


def template_arguments(where: str, columns: Mapping[str, Any]) -> dict[str, Any]:
    """Return a row's `chat_template_kwargs` and `tools`, as `apply_chat_template` takes them."""
    cells = {name.casefold(): value for name, value in columns.items()}
    arguments, tools = (_parsed(cells.get(name)) for name in ("chat_template_kwargs", "tools"))
    if not isinstance(arguments := arguments or {}, dict):
        raise ValueError(f"{where}: chat_template_kwargs must be an object, got {arguments!r:.80}")
    if tools and isinstance(tools, list) and all(isinstance(tool, Mapping) for tool in tools):
        arguments = {"tools": tools} | arguments
    _require_unicode(where, arguments)
    return dict(arguments)
