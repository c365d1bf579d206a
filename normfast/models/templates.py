"""Writing a chat in a tokenizer's template. `normfast.models.replies` reads what comes back."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import datetime
from typing import Any

from jinja2 import TemplateError, UndefinedError

from normfast.data.chats import Messages, message_text
from normfast.data.prompts import Prompt

_NOW: ContextVar[datetime | None] = ContextVar("now", default=None)
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")

_Form = Callable[[str], Any]  # from a text to a message's content


@contextmanager
def fixed_time(moment: datetime) -> Iterator[None]:
    """Render every chat template as at `moment`. Some, such as Llama 3.2's, print the date."""
    token = _NOW.set(moment)
    try:
        yield
    finally:
        _NOW.reset(token)


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def _apply(tokenizer: Any, messages: Messages, form: _Form, arguments: dict[str, Any]) -> str:
    turns = [
        x if x.get("content") is None else {**x, "content": form(message_text(x))} for x in messages
    ]
    template = tokenizer.get_chat_template(arguments.get("chat_template"), arguments.get("tools"))
    if now := _NOW.get():  # transformers passes a template no function, so the calls are replaced
        template = _CLOCK.sub(lambda call: repr(now.strftime(call[2])), template)
    arguments = arguments | {"chat_template": template, "tokenize": False}
    return str(tokenizer.apply_chat_template(turns, **arguments))


def _content_form(
    tokenizer: Any, messages: Messages, arguments: dict[str, Any]
) -> tuple[_Form, set[str]]:
    """Return the form of content that the template reads, and the roles that it still leaves out.

    Most templates read strings, and some only lists of parts. Given the other form, they write an
    empty turn or a Python list without complaint, so the chat is first rendered with marked texts.
    The assistant's turns are not checked, since templates shorten those on purpose.
    """
    marks = {x["role"]: f"MARK{i}." for i, x in enumerate(messages) if x["role"] != "assistant"}
    marked = [{**x, "content": marks.get(x["role"], x.get("content"))} for x in messages]
    arguments = arguments | {"continue_final_message": False}

    def left_out(form: _Form) -> set[str]:
        text = _apply(tokenizer, marked, form, arguments)
        return {role for role, mark in marks.items() if mark not in text}

    with suppress(UndefinedError):  # such as from `content[0]["text"]`
        if "user" not in (roles := left_out(str)):
            return str, roles
    return _as_parts, left_out(_as_parts)


def conversation_text(tokenizer: Any, messages: Messages) -> str:
    """Return a finished conversation in the tokenizer's template."""
    return _apply(tokenizer, messages, _content_form(tokenizer, messages, {})[0], {})


def chat_text(tokenizer: Any, prompt: Prompt) -> str:
    """Return a chat in the tokenizer's template, ready for the assistant to answer or go on."""
    if not tokenizer.chat_template:
        raise ValueError(
            "the prompts are chats, and the tokenizer has no chat template: "
            "use an instruction-tuned model, or plain text"
        )
    begun = prompt.messages[-1]["role"] == "assistant"
    arguments = {"add_generation_prompt": not begun, "continue_final_message": begun}
    arguments |= prompt.template_arguments
    try:
        form, left_out = _content_form(tokenizer, prompt.messages, arguments)
        text = _apply(tokenizer, prompt.messages, form, arguments)
    except (TemplateError, TypeError, ValueError) as error:
        raise ValueError(
            f"{prompt.where}: the model's chat template refuses a prompt: {error}"
        ) from error
    if left_out:
        raise ValueError(
            f"{prompt.where}: the model's chat template leaves out the message whose role is "
            f"{min(left_out)!r}: give it a role that the template knows, or remove it"
        )
    return text


def thinking_arguments(thinking: bool) -> dict[str, Any]:
    """Return the arguments that turn thinking on or off, under each name that templates use."""
    mode = "thinking" if thinking else "chat"
    return {"enable_thinking": thinking, "thinking": thinking, "thinking_mode": mode}


def has_thinking_switch(tokenizer: Any) -> bool:
    """Whether `thinking_arguments` change what the template writes."""
    chat = [{"role": "user", "content": "Hello"}]
    on, off = (
        _apply(tokenizer, chat, str, thinking_arguments(x) | {"add_generation_prompt": True})
        for x in (True, False)
    )
    return on != off
