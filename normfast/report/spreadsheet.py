"""CSV that a spreadsheet opens as text, and never as formulas."""

import csv
import io
from collections.abc import Mapping, Sequence


def _inert(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = value.replace("\0", "\ufffd")  # a model can write a NUL, which marks a file as binary
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def to_csv(rows: Sequence[Mapping[str, object]]) -> str:
    text = io.StringIO()
    text.write("\ufeff")  # Excel takes a file without this mark for the local code page
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_inert, rows[0]))
    writer.writerows(map(_inert, row.values()) for row in rows)
    return text.getvalue()
