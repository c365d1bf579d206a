"""Texts and chats as a model's tokens."""

from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from normfast.data.prompts import Prompt
from normfast.models.structure import text_config


def opening_ids(tokenizer: Any) -> list[int]:
    """Return the BOS token if the tokenizer puts one before a text, and otherwise nothing."""
    return [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]


def without_opening(ids: list[int], opening: list[int]) -> list[int]:
    """Drop the BOS token from the ids of a text that spells it out."""
    return ids[len(opening) :] if ids[: len(opening)] == opening else ids


def encode(model: Any, tokenizer: Any, texts: Sequence[str], special: bool) -> list[list[int]]:
    """Tokenize `texts`. With `special`, a text that spells out the BOS token gets only one."""
    if not texts:
        return []
    encoded = list(tokenizer(list(texts), add_special_tokens=special, verbose=False).input_ids)
    vocab = model.config.get_text_config().vocab_size
    for text, ids in zip(texts, encoded, strict=True):
        if (text.strip() and not ids) or max(ids, default=0) >= vocab:
            raise ValueError(f"the tokenizer does not match the model, on {text[:60]!r}")
    if special and (opening := opening_ids(tokenizer)):
        return [opening + without_opening(ids[1:], opening) for ids in encoded]
    return encoded


def chat_text(tokenizer: Any, prompt: Prompt) -> str:
    """Return a chat in the tokenizer's template, ready for the assistant's answer."""
    if not tokenizer.chat_template:
        raise ValueError(
            "the prompts are chats, and the tokenizer has no chat template: "
            "use an instruction-tuned model, or plain text"
        )
    begun = prompt.messages[-1]["role"] == "assistant"
    arguments = {"add_generation_prompt": not begun, "continue_final_message": begun}
    arguments |= {**prompt.template_arguments, "tokenize": False}
    try:
        return str(tokenizer.apply_chat_template(prompt.messages, **arguments))
    except (TemplateError, TypeError, ValueError) as error:
        raise ValueError(
            f"{prompt.where}: the model's chat template refuses a prompt: {error}"
        ) from error


def encode_prompts(model: Any, tokenizer: Any, prompts: Sequence[str]) -> list[list[int]]:
    """Tokenize texts and chats alike. A chat's template supplies its own special tokens."""
    rows = list(map(Prompt.of, prompts))
    chats = [chat_text(tokenizer, row) for row in rows if row.messages]
    templated = iter(encode(model, tokenizer, chats, special=False))
    plain = iter(encode(model, tokenizer, [x for x in rows if not x.messages], special=True))
    return [next(templated if row.messages else plain) for row in rows]


def vocab_size(model: Any, tokenizer: Any) -> int:
    """Return the number of real tokens, leaving out the spare ids of a padded head."""
    return int(min(len(tokenizer), text_config(model).vocab_size))


def eos_ids(model: Any, tokenizer: Any) -> set[int]:
    listed = model.generation_config.eos_token_id
    return {tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])} - {None}
