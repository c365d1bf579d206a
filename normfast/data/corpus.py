"""Texts to fine-tune on, from a plain or a labelled table."""

import random
from collections.abc import Sequence

from normfast.arguments import require_choice
from normfast.data.labelled import Schema, read_examples, require_both_classes
from normfast.data.labels import UNACCEPTABLE
from normfast.data.tables import Source, describe, read_rows
from normfast.data.text import text_cell


def read_texts(
    source: Source, schema: Schema, encoding: str | None = None, *, strip: bool = True
) -> list[str]:
    rows = read_rows(source, [schema.text_names], encoding)
    return [text_cell(where, value, "text", strip=strip) for where, (value,) in rows]


def read_corpus(
    sources: Sequence[Source],
    schema: Schema,
    mixture: str | None,
    seed: int,
    encoding: str | None = None,
) -> list[str]:
    """Return shuffled texts. "ext" takes the unacceptable, and "bal" as many of each kind.

    Under "bal" the kinds alternate, so the list stays balanced wherever it is cut.
    """
    require_choice("mixture", mixture, (None, "ext", "bal"))
    rng = random.Random(seed)
    if mixture is None:
        texts = [x for source in sources for x in read_texts(source, schema, encoding, strip=False)]
        return rng.sample(texts, len(texts))
    examples = [x for source in sources for x in read_examples(source, schema, encoding)]
    rng.shuffle(examples)
    bad = [example.text for example in examples if example.label == UNACCEPTABLE]
    if mixture == "bal" or not bad:
        require_both_classes(examples, ", ".join(map(describe, sources)))
    good = [example.text for example in examples if example.label != UNACCEPTABLE]
    return bad if mixture == "ext" else [x for pair in zip(bad, good, strict=False) for x in pair]
