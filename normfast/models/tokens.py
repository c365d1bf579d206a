"""Texts and chats as a model's tokens."""

from collections.abc import Sequence
from typing import Any

from normfast.data.prompts import Prompt
from normfast.models.structure import context_length, text_config
from normfast.models.templates import chat_text

_PIECE = 1 << 16  # characters that are tokenized at once, to measure a long prompt
_CONTEXTS = 8  # a model with rotary embeddings can read past its context, but not this many times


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


def _refuse_if_huge(model: Any, tokenizer: Any, text: str, where: str) -> None:
    """Refuse a text that is many times the model's context, having tokenized only its start.

    A tokenizer takes hundreds of bytes for each token, and aborts the process if it cannot.
    """
    if len(text) <= _PIECE or (positions := context_length(model)) is None:
        return
    count = 0
    for start in range(0, len(text), _PIECE):
        count += len(tokenizer(text[start : start + _PIECE], verbose=False).input_ids)
        if count > _CONTEXTS * positions:
            raise ValueError(
                f"{where}: the prompt has {len(text):,} characters, which make over "
                f"{_CONTEXTS * positions:,} tokens, and the model has only {positions:,} "
                "positions: shorten it, or check that prompt_column names the prompts"
            )


def encode_prompts(model: Any, tokenizer: Any, prompts: Sequence[str]) -> list[list[int]]:
    """Tokenize texts and chats alike. A chat's template supplies its own special tokens."""
    rows, chats, texts = list(map(Prompt.of, prompts)), list[str](), list[str]()
    for row in rows:
        text = chat_text(tokenizer, row) if row.messages else row
        _refuse_if_huge(model, tokenizer, text, row.where)
        (chats if row.messages else texts).append(text)
    templated = iter(encode(model, tokenizer, chats, special=False))
    plain = iter(encode(model, tokenizer, texts, special=True))
    return [next(templated if row.messages else plain) for row in rows]


def vocab_size(model: Any, tokenizer: Any) -> int:
    """Return the number of real tokens, leaving out the spare ids of a padded head."""
    return int(min(len(tokenizer), text_config(model).vocab_size))


def eos_ids(model: Any, tokenizer: Any) -> set[int]:
    listed = model.generation_config.eos_token_id
    return {tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])} - {None}
