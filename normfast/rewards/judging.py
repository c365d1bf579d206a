"""A classifier on users' tables: measured against their labels, or scoring their sentences."""

import copy
import os
from collections.abc import Sequence
from typing import Any

from normfast.data.labelled import Example, Schema, context_cell, read_examples
from normfast.data.labels import UNACCEPTABLE
from normfast.data.tables import Source, read_rows
from normfast.data.text import text_cell
from normfast.metrics import classification
from normfast.rewards.classifier import ClassifierReward

Classifier = ClassifierReward | str | os.PathLike[str]


def _scores(classifier: Classifier, texts: Sequence[str], contexts: Sequence[str]) -> list[float]:
    if not isinstance(classifier, ClassifierReward):
        classifier = ClassifierReward(classifier)
    if classifier.knows_context:  # a context column is a request to read it
        classifier = copy.copy(classifier)
        classifier.with_prompt = True
    return classifier([f"{context} " for context in contexts], completions=texts)


def judge_examples(classifier: Classifier, examples: Sequence[Example]) -> dict[str, Any]:
    texts, labels, contexts = zip(*examples, strict=True)
    acceptable = [label != UNACCEPTABLE for label in labels]
    return classification.summary(_scores(classifier, texts, contexts), acceptable)


def evaluate_classifier(
    classifier: Classifier,
    data: Source,
    *,
    schema: Schema | None = None,
    encoding: str | None = None,
) -> dict[str, Any]:
    """The accuracy on a labelled table, on each class and balanced, and the AUC.

    A share is a dict of its `value` and the `low` and `high` ends of its 95% interval.
    """
    return judge_examples(classifier, read_examples(data, schema, encoding))


def score_sentences(
    classifier: Classifier,
    data: Source,
    *,
    schema: Schema | None = None,
    encoding: str | None = None,
) -> list[dict[str, Any]]:
    """Each row's `text`, its `score`, and whether it is `acceptable`."""
    schema = schema or Schema()
    columns = [schema.text_names, *([(schema.context_column,)] if schema.context_column else [])]
    rows = read_rows(data, columns, encoding)
    texts = [text_cell(where, values[0], "text") for where, values in rows]
    contexts = [context_cell(where, *values[1:]) for where, values in rows]
    return [
        {"text": text, "score": score, "acceptable": score >= classification.THRESHOLD}
        for text, score in zip(texts, _scores(classifier, texts, contexts), strict=True)
    ]
