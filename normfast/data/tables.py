"""Text, JSONL and CSV files as rows of named columns, however they were saved."""

import csv
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from charset_normalizer import from_bytes

# Each wanted column, as the names that it may go by, the preferred one first.
Columns = Sequence[Sequence[str]]

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 20  # rows


class Row(NamedTuple):
    where: str  # the file and line, for messages
    values: tuple[Any, ...]  # one for each wanted column


def read_rows(path: Path, columns: Columns) -> list[Row]:
    """Read `columns` from every row that is not blank. Names match in any letter case."""
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        raise ValueError(f"{path}: expected a file ending in {', '.join(_READERS)}")
    decoded = from_bytes(path.read_bytes(), cp_isolation=_ENCODINGS, threshold=1.0).best()
    if decoded is None or "\0" in str(decoded):
        raise ValueError(f"{path} is not text in a known encoding: save it as UTF-8")
    rows = list(reader(path, io.StringIO(str(decoded), newline=None).read(), columns))
    if not rows:
        raise ValueError(f"{path} has no rows")
    return rows


def _numbered_lines(path: Path, text: str) -> Iterator[tuple[str, str]]:
    # Not splitlines(), which also breaks at U+0085 and U+2028 inside a sentence.
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield f"{path}, line {number}", line


def _locate(names: Sequence[str], columns: Columns) -> list[list[int]]:
    """For each column, the places in `names` of its most preferred name that is there."""
    folded = [name.strip().casefold() for name in names]
    places = []
    for aliases in columns:
        present = next((a.casefold() for a in aliases if a.casefold() in folded), None)
        places.append([i for i, name in enumerate(folded) if name == present])
    return places


def _select(where: str, names: Sequence[str], columns: Columns) -> list[int]:
    places = _locate(names, columns)
    for aliases, found in zip(columns, places, strict=True):
        if not found:
            wanted = " or ".join(map(repr, aliases))
            raise ValueError(f"{where}: no column named {wanted} among {list(names)}")
        if len(found) > 1:
            raise ValueError(f"{where}: {len(found)} columns are named {names[found[0]]!r}")
    return [found[0] for found in places]


def _read_lines(path: Path, text: str, columns: Columns) -> Iterator[Row]:
    if len(columns) > 1:
        names = " and ".join(repr(aliases[0]) for aliases in columns)
        raise ValueError(f"{path}: plain text has no columns; use CSV or JSONL with {names}")
    return (Row(where, (line,)) for where, line in _numbered_lines(path, text))


def _read_jsonl(path: Path, text: str, columns: Columns) -> Iterator[Row]:
    for where, line in _numbered_lines(path, text):
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"{where}: expected one JSON object a line ({error.msg})") from None
        if isinstance(record, str):
            record = {columns[0][0]: record}
        if not isinstance(record, Mapping):
            raise ValueError(f"{where}: expected a JSON object, got a {type(record).__name__}")
        values = list(record.values())
        yield Row(where, tuple(values[i] for i in _select(where, list(record), columns)))


def _split(path: Path, text: str, separator: str) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    start = 1
    try:
        for cells in reader:
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield f"{path}, line {start}", cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {start}: broken quoting ({error})") from None


def _header(path: Path, text: str, separator: str, columns: Columns) -> tuple[int, int]:
    """The width and line index of the widest early line that names every column; width 0 if none.

    Widest, because a title above the header may be the bare word "Prompt".
    """
    best = (0, 0)
    for index, line in enumerate(islice(io.StringIO(text), _HEADER_WITHIN)):
        cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
        if len(cells) > best[0] and all(_locate(cells, columns)):
            best = (len(cells), index)
    return best


def _read_table(path: Path, text: str, separator: str, start: int, columns: Columns) -> list[Row]:
    body = "\n" * start + text.split("\n", start)[-1]  # blank the title, and keep line numbers
    records = _split(path, body, separator)
    where, names = next(records)
    places = _select(where, names, columns)
    rows = []
    for where, cells in records:
        if len(cells) > len(names):
            raise ValueError(
                f"{where}: {len(cells)} cells under a header of {len(names)}; "
                f"put quotes around text that holds {separator!r}"
            )
        if cells != names:  # files joined end to end repeat their header
            rows.append(Row(where, tuple(cells[i] if i < len(cells) else "" for i in places)))
    return rows


def _read_delimited(path: Path, text: str, columns: Columns) -> Iterator[Row]:
    headers = {separator: _header(path, text, separator, columns) for separator in _SEPARATORS}
    widest = max(width for width, _ in headers.values())
    if not widest:
        wanted = " and ".join(" or ".join(map(repr, aliases)) for aliases in columns)
        first = text.lstrip().partition("\n")[0][:80]
        raise ValueError(f"{path}: no header row names {wanted}; the file begins {first!r}")
    # A one-column header does not show its separator: take the first that fits every row.
    faults = []
    for separator, (width, start) in headers.items():
        if width == widest:
            try:
                return iter(_read_table(path, text, separator, start, columns))
            except ValueError as fault:
                faults.append(fault)
    raise faults[0]


_READERS = {
    ".txt": _read_lines,
    ".jsonl": _read_jsonl,
    ".ndjson": _read_jsonl,
    ".csv": _read_delimited,
    ".tsv": _read_delimited,
}


def text_cell(where: str, value: object, what: str) -> str:
    """`value` as a string that says something, without the space around it."""
    if not isinstance(value, str):
        raise ValueError(f"{where}: the {what} must be text, got {value!r:.80}")
    if not value.strip():
        raise ValueError(f"{where}: the {what} is empty")
    return value.strip()
