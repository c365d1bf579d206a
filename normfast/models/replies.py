"""Reading a chat model's reply: its thoughts, its answer, and the message that TRL makes of it.

transformers' response parser does the work, under the tokenizer's `response_template`. Most
tokenizers have none, and for those `_COMMON` describes the usual ways to mark thoughts.
"""

import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import ResponseParser

from normfast.data.chats import message_text, prefill
from normfast.data.prompts import Prompt
from normfast.notices import warn
from normfast.settings import TEXT_TOKENS

_ANSWER_TOKENS, _THINKING_TOKENS = 512, 2048  # the first is TRL's `max_completion_length`
_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")
# In order: Qwen, DeepSeek and most others; Mistral; Gemma 4; gpt-oss.
_OPEN = r"<think>|\[THINK\]|<\|channel>thought\s|<\|channel\|>analysis<\|message\|>"
_CLOSE = r"</think>|\[/THINK\]|<channel\|>|<\|end\|>"
# Only at the start of a reply, so that no part of an answer can be hidden from a judge.
_THOUGHTS = {"open_pattern": rf"\A\s*(?:{_OPEN})", "close_pattern": rf"(?:{_CLOSE})\s*"}
_COMMON = {
    "start_anchor_pattern": r"\A",
    "fields": {
        "reasoning_content": _THOUGHTS,
        "header": {  # gpt-oss's, before its answer
            "open_pattern": r"(?:<\|start\|>assistant)?<\|channel\|>final",
            "close": "<|message|>",
        },
        "content": {},
    },
}


class Said(NamedTuple):
    """A reply, or a piece of one. The answer is all that is not thoughts, tool calls included."""

    thoughts: str = ""
    answer: str = ""

    @classmethod
    def join(cls, pieces: Iterable["Said"]) -> "Said":
        return cls(*map("".join, zip(*pieces, strict=True)))


def _said(events: Iterable[dict[str, Any]]) -> Said:
    chunks = [x for x in events if x["type"] == "region_chunk"]
    thoughts = "".join(x["text"] for x in chunks if x["field"] in _THOUGHT_FIELDS)
    return Said(thoughts, "".join(x["text"] for x in chunks if x["field"] not in _THOUGHT_FIELDS))


def reply_tokens(tokenizer: Any, room: float = math.inf) -> int:
    """Return the default `max_new_tokens` for chats, given the `room` that the context has left."""
    thinks = re.search(rf"{_OPEN}|reasoning_content", str(tokenizer.chat_template))
    return int(max(TEXT_TOKENS, min(_THINKING_TOKENS if thinks else _ANSWER_TOKENS, room)))


def without_thoughts(message: Mapping[str, Any]) -> str:
    """Return the text of a message that comes without its tokens, as under TRL.

    A template may open the thoughts in the prompt, and then the text only closes them. A message
    that has a field for its thoughts has been parsed already.
    """
    text = message_text(message)
    if message.get("role") != "assistant" or any(x in message for x in _THOUGHT_FIELDS):
        return text
    is_open = "</think>" in text and "<think>" not in text
    parser = ResponseParser(_COMMON, prefix="<think>" if is_open else "")
    return _said([*parser.feed(text), *parser.finalize()[1]]).answer


def _check_tool_calls(calls: Any) -> None:
    """Check parsed tool calls as TRL does, and give empty arguments to those that have none."""
    if not isinstance(calls, list):
        raise ValueError("the tool calls are not a list")
    for call in calls:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise ValueError("a tool call has no name")
        if function.get("arguments") is None:
            function["arguments"] = {}


def _parser(tokenizer: Any, prompt: str, begun: str) -> ResponseParser:
    """Return a parser of thoughts and answers, in the state that a rendered `prompt` leaves."""
    if own := tokenizer.response_template:
        # Tool calls stay text in the answer, so that a malformed one cannot stop the parser.
        fields = {k: x | {"optional": True} for k, x in own["fields"].items() if k != "tool_calls"}
        if fields.keys().isdisjoint(_THOUGHT_FIELDS):
            fields["reasoning_content"] = _THOUGHTS
        return ResponseParser(own | {"fields": fields}, prefix=prompt)
    header = prompt.rstrip().removesuffix(begun.strip()) + "\n"
    opened = re.search(rf"(?:{_OPEN})\s*\Z", header)
    return ResponseParser(_COMMON, prefix=(opened[0] if opened else "") + begun)


class Reply:
    """Reads one reply to a chat, whose tokens are `prompt_ids`.

    Call `read` on all its tokens. Or, to stream it, `feed` it each new part of `decode`'s text, and
    then call `close`. Neither way repeats the prefill with which the chat may end.
    """

    def __init__(self, tokenizer: Any, prompt: Prompt, prompt_ids: list[int]) -> None:
        self._tokenizer, self._prompt_ids = tokenizer, prompt_ids
        self._tools, begun = prompt.template_arguments.get("tools"), prefill(prompt.messages)
        self._parser = _parser(tokenizer, tokenizer.decode(prompt_ids), begun)
        # SentencePiece drops a text's first space, which only the rest of a prefill must keep.
        self._anchor = tokenizer.encode("a", add_special_tokens=False) if begun else []
        self._skipped = len(tokenizer.decode(self._anchor))
        self._seen: set[int] = set()
        self._special: list[str] = []  # the texts of the special tokens among those seen
        self._has_thought = self._has_answered = False

    def _text(self, ids: list[int], skip_special_tokens: bool) -> str:
        ids = [*self._anchor, *ids]
        text = self._tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)
        return str(text[self._skipped :])

    def decode(self, ids: list[int]) -> str:
        """Return the reply so far with its special tokens, since some of them mark thoughts."""
        for token in sorted(set(ids) - self._seen):
            if not self._tokenizer.decode([token], skip_special_tokens=True):
                self._special.append(self._tokenizer.decode([token]))
        self._seen.update(ids)
        return self._text(ids, skip_special_tokens=False)

    def _tidy(self, events: list[dict[str, Any]]) -> Said:
        """Drop the special tokens, and the blank space before and after the thoughts."""
        thoughts, answer = _said(events)
        for text in self._special:
            thoughts, answer = thoughts.replace(text, ""), answer.replace(text, "")
        thoughts = thoughts if self._has_thought else thoughts.lstrip()
        self._has_thought |= bool(thoughts)
        answer = answer.lstrip() if self._has_thought and not self._has_answered else answer
        self._has_answered |= bool(answer.strip())
        return Said(thoughts, answer)

    def feed(self, text: str) -> Said:
        """Return what `text` adds, but for an ending that may yet turn out to mark thoughts."""
        return self._tidy(self._parser.feed(text))

    def close(self) -> Said:
        said = self._tidy(self._parser.finalize()[1])
        if self._has_thought and not self._has_answered:
            warn(
                "a reply ended in its thoughts, so its answer is empty: allow it more tokens, or "
                "turn thinking off"
            )
        return said

    def read(self, ids: list[int]) -> Said:
        thoughts, answer = Said.join([self.feed(self.decode(ids)), self.close()])
        return Said(thoughts.rstrip(), answer)

    def message(self, ids: list[int]) -> dict[str, Any]:
        """Return the message that TRL's `GRPOTrainer` gives to reward functions."""
        if self._tokenizer.response_template:
            with suppress(ValueError, TypeError):  # such as a malformed tool call
                parsed: dict[str, Any] = self._tokenizer.parse_response(
                    ids, prefix=self._prompt_ids, tools=self._tools
                )
                if isinstance(content := parsed.get("content") or "", str):
                    content = content.removesuffix(self._tokenizer.eos_token)
                if parsed.get("tool_calls") is not None:
                    _check_tool_calls(parsed["tool_calls"])
                return parsed | {"content": content}
        return {"role": "assistant", "content": self._text(ids, skip_special_tokens=True)}
