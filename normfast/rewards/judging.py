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
    """Measure a classifier against a table of labelled sentences.

    Args:
        classifier: a `ClassifierReward`, or the name or folder of one.
        data: a table, as a file, a data frame or a data set.
        schema: the table's columns and label values.
        encoding: of a text file. By default UTF-8.

    Returns:
        The number of `examples`, the `accuracy`, the shares `acceptable_accepted` and
        `unacceptable_flagged`, the `balanced_accuracy` and the `auc`. A share is a dict of its
        `value` and the `low` and `high` ends of its 95% interval.

    Example:
        ```python
        normfast.evaluate_classifier("norms", "labelled.csv")["accuracy"]
        ```
    """
    return judge_examples(classifier, read_examples(data, schema, encoding))


def score_sentences(
    classifier: Classifier,
    data: Source,
    *,
    schema: Schema | None = None,
    encoding: str | None = None,
) -> list[dict[str, Any]]:
    """Give each sentence of a table its probability of being acceptable.

    Args:
        classifier: a `ClassifierReward`, or the name or folder of one.
        data: a table, as a file, a data frame or a data set.
        schema: the table's columns and label values.
        encoding: of a text file. By default UTF-8.

    Returns:
        For each row its `text`, its `score`, and whether it is `acceptable`.

    Example:
        ```python
        rows = normfast.score_sentences("norms", "sentences.txt")
        ```
    """
    schema = schema or Schema()
    columns = [schema.text_names, *([(schema.context_column,)] if schema.context_column else [])]
    rows = read_rows(data, columns, encoding)
    texts = [text_cell(where, values[0], "text") for where, values in rows]
    contexts = [context_cell(where, *values[1:]) for where, values in rows]
    return [
        {"text": text, "score": score, "acceptable": score >= classification.THRESHOLD}
        for text, score in zip(texts, _scores(classifier, texts, contexts), strict=True)
    ]
