"""CSV and its kin, whatever the separator, and under any title."""

import csv
import io
from collections.abc import Iterator
from itertools import islice, zip_longest
from pathlib import Path

from normfast.data.columns import Columns, Row, locate, pick, select

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 20  # rows


def _split(path: Path, text: str, separator: str) -> Iterator[tuple[str, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # a cell may be a whole book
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
        if len(cells) > best[0] and all(locate(cells, columns)):
            best = (len(cells), index)
    return best


def _read_table(path: Path, text: str, separator: str, start: int, columns: Columns) -> list[Row]:
    body = "\n" * start + text.split("\n", start)[-1]  # blank the title, and keep line numbers
    records = _split(path, body, separator)
    where, names = next(records)
    places = select(where, names, columns)
    rows = []
    for where, cells in records:
        if len(cells) > len(names):
            raise ValueError(
                f"{where}: {len(cells)} cells under a header of {len(names)}; "
                f"put quotes around text that holds {separator!r}"
            )
        if cells != names:  # files joined end to end repeat their header
            fields = list(zip_longest(names, cells, fillvalue=""))
            rows.append(Row(where, pick(fields, places, columns)))
    return rows


def read_delimited(path: Path, text: str, columns: Columns) -> Iterator[Row]:
    headers = {separator: _header(path, text, separator, columns) for separator in _SEPARATORS}
    widest = max(width for width, _ in headers.values())
    if not widest:
        wanted = " and ".join(" or ".join(map(repr, aliases)) for aliases in columns if aliases)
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
