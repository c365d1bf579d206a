"""Contexts and their human continuations, cut from users' texts."""

import random
from collections.abc import Sequence
from typing import NamedTuple

from normfast.data.corpus import read_texts
from normfast.data.labelled import Schema
from normfast.data.sentences import split_sentences
from normfast.data.tables import Source, as_sources

_LEAST = 4  # texts: two to train on and two to hold out, since a distractor is from another


class Passage(NamedTuple):
    context: str
    continuation: str


def sentences_of(text: str) -> list[str]:
    whole, rest = split_sentences(text)
    return [*whole, rest] if rest.strip() else whole


def read_sentences(
    corpus: Source | Sequence[Source],
    text_column: str | None,
    least: int,
    name: str,
    encoding: str | None,
) -> list[list[str]]:
    """Return the sentences of each distinct text that has at least `least`."""
    schema = Schema(text_column=text_column)
    texts = dict.fromkeys(
        x for source in as_sources(corpus) for x in read_texts(source, schema, encoding)
    )
    found = [own for own in map(sentences_of, texts) if len(own) >= least]
    if len(found) < _LEAST:
        raise ValueError(
            f"{name} needs at least {_LEAST} different texts of {least} sentences or more, and has "
            f"{len(found)}: give a whole story or passage in each row"
        )
    return found


def split_corpus(
    corpus: Source | Sequence[Source],
    eval_corpus: Source | Sequence[Source] | None,
    text_column: str | None,
    least: int,
    rng: random.Random,
    encoding: str | None = None,
) -> tuple[list[list[str]], list[list[str]]]:
    """Return shuffled training texts, and held-out ones: `eval_corpus`, or else a tenth."""
    texts = read_sentences(corpus, text_column, least, "corpus", encoding)
    rng.shuffle(texts)
    if eval_corpus is not None:
        return texts, read_sentences(eval_corpus, text_column, least, "eval_corpus", encoding)
    held = max(2, len(texts) // 10)
    return texts[held:], texts[:held]


def cut_passages(text: Sequence[str], context: int, continuation: int) -> list[Passage]:
    """Return a passage for each `continuation` sentences.

    A short text is cut in that proportion.
    """
    if len(text) < context + continuation:
        context = max(1, len(text) * context // (context + continuation))
        continuation = len(text) - context
    return [
        Passage("".join(text[i - context : i]).lstrip(), "".join(text[i : i + continuation]))
        for i in range(context, len(text) - continuation + 1, continuation)
    ]
