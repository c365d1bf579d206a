"""Sentences labelled acceptable, unacceptable or neutral."""

from collections.abc import Sequence
from typing import NamedTuple

from normfast.data.columnar import ClassIndex
from normfast.data.labels import ACCEPTABLE, NAMES, UNACCEPTABLE, USUAL, folded, is_good_name
from normfast.data.tables import Source, read_rows
from normfast.data.text import text_cell
from normfast.settings import Config, Flag, documented, setting

_REMEDY = "list what each value means (--acceptable, --unacceptable, --neutral)"


def _numbers_are_usual(names: Sequence[str]) -> bool:
    """Whether a column of two named classes has the acceptable one as its class 1, or no names."""
    if len(names) != 2 or folded(names[0]) in ("1", *NAMES[1:]):
        return False
    return is_good_name(name := names[ACCEPTABLE]) or folded(name) in ("pos", "good", "label_1")


class Example(NamedTuple):
    text: str
    label: int
    context: str = ""  # what came before the text


@documented
class Schema(Config):
    """Where a table keeps its sentences and labels, and what the labels mean.

    Unless the values are listed, they are 1 or "acceptable", 0 or "unacceptable", and "neutral".
    Only a column named `label` is taken to follow that rule: a 1 under `toxic` means the opposite.
    A `datasets.ClassLabel` column is read by the names of its classes.
    """

    title = "Columns and labels"

    text_column: str | None = setting(
        "The sentences' column. By default `text`, or else `sentence`.", default=None
    )
    label_column: str = setting("The labels' column.", default="label")
    context_column: str | None = setting("A column of what came before each.", default=None)
    acceptable: Sequence[object] = setting(
        "The label values that mean acceptable.", default=(), flag=Flag(list[str])
    )
    unacceptable: Sequence[object] = setting(
        "The label values that mean unacceptable.", default=(), flag=Flag(list[str])
    )
    neutral: Sequence[object] = setting(
        "The label values that mean neutral.", default=(), flag=Flag(list[str])
    )

    def __post_init__(self) -> None:
        listed = [
            (folded(value), label)
            for label, name in enumerate(NAMES)
            for value in self._values(name)
        ]
        if listed and not (self._values("acceptable") and self._values("unacceptable")):
            raise ValueError("list the label values of both acceptable and unacceptable sentences")
        if len(dict(listed)) < len(set(listed)):
            raise ValueError("a label value is listed with two meanings")
        object.__setattr__(self, "_meanings", dict(listed))

    def _values(self, name: str) -> Sequence[object]:
        values = getattr(self, name)
        return values if isinstance(values, list | tuple) else [values]

    @property
    def text_names(self) -> tuple[str, ...]:
        return (self.text_column,) if self.text_column else ("text", "sentence", "sentences")

    def label(self, where: str, value: object, advise: bool = True) -> int:
        """Return a value's label. With `advise`, an error suggests listing the values."""
        listed: dict[str, int] = vars(self)["_meanings"]
        if isinstance(value, ClassIndex):
            by_number = folded(value) in listed if listed else _numbers_are_usual(value.names)
            value = value if by_number else value.names[value]
        meanings, plain = listed or USUAL, folded(value)
        if plain not in meanings:
            remedy = f"use one of {', '.join(map(repr, meanings))}"
            if advise:
                remedy += f", or {_REMEDY}"
            raise ValueError(f"{where}: unknown label {value!r:.80}; {remedy}")
        if not listed and plain.isdigit() and self.label_column.casefold() != "label":
            raise ValueError(
                f"{where}: {value!r} under {self.label_column!r} could mean either; {_REMEDY}"
            )
        return meanings[plain]


def context_cell(where: str, value: object = None) -> str:
    is_blank = value is None or (isinstance(value, str) and not value.strip())
    return "" if is_blank else text_cell(where, value, "context")


def read_examples(
    source: Source, schema: Schema | None = None, encoding: str | None = None
) -> list[Example]:
    schema = schema or Schema()
    columns = [schema.text_names, (schema.label_column,)]
    columns += [(schema.context_column,)] if schema.context_column else []
    return [
        Example(
            text_cell(where, text, "text"),
            schema.label(where, label),
            context_cell(where, *context),
        )
        for where, (text, label, *context) in read_rows(source, columns, encoding)
    ]


def require_both_classes(examples: Sequence[Example], what: str) -> None:
    found = {example.label == UNACCEPTABLE for example in examples}
    if len(found) < 2:
        raise ValueError(
            f"{what} must hold both acceptable and unacceptable sentences, and all {len(examples)} "
            f"are {NAMES[False in found]}: add some of the others, or check what the labels mean"
        )
