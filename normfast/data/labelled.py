"""Sentences labelled acceptable or not."""

import re
from pathlib import Path
from typing import NamedTuple

from normfast.data.tables import read_rows, text_cell

_LABELS = {"1": 1, "acceptable": 1, "0": 0, "unacceptable": 0}
_ZEROS = re.compile(r"(?<=^[01])([.,]0*)?(e\+?0+)?$")  # a spreadsheet's 1.00, 1,0 or 1E+00


class Example(NamedTuple):
    text: str
    label: int  # 1 is acceptable


def read_examples(path: Path) -> list[Example]:
    """Read the `text` and `label` columns. A label is 1 or "acceptable", 0 or "unacceptable"."""
    examples = []
    for where, (text, label) in read_rows(path, [("text", "sentence"), ("label",)]):
        value = _LABELS.get(_ZEROS.sub("", str(label).strip().casefold()))
        if value is None:
            raise ValueError(
                f"{where}: unknown label {label!r}; use 1 or 'acceptable', and 0 or 'unacceptable'"
            )
        examples.append(Example(text_cell(where, text, "text"), value))
    return examples
