"""CSV and its kin, whatever the separator, and under any title."""

import csv
import io
from collections.abc import Iterator
from itertools import islice, zip_longest
from pathlib import Path
from typing import NamedTuple

from normfast.data.columns import Columns, Row, locate, pick_cells, select

_SEPARATORS = "\t,;|"
_NO_SEPARATOR = "\x1f"  # that of a header with one cell: each row is then one cell too
_HEADER_WITHIN = 20  # lines


class _Header(NamedTuple):
    """A line that names every wanted column, when it is split at this separator."""

    line: int  # from 0
    separator: str
    names: list[str]
    spaced: bool  # whether a space follows a separator, as it does in prose


def _trimmed(cells: list[str]) -> list[str]:
    while cells and not cells[-1].strip():
        cells = cells[:-1]
    return cells


def _candidates(text: str, columns: Columns) -> Iterator[_Header]:
    for index, line in enumerate(islice(io.StringIO(text), _HEADER_WITHIN)):
        found = []
        for separator in (*filter(line.__contains__, _SEPARATORS), _NO_SEPARATOR):
            cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True))
            if all(locate(cells, columns)):
                found.append(_Header(index, separator, _trimmed(cells), f"{separator} " in line))
        if found:
            yield max(found, key=lambda header: len(header.names))


def _records(path: Path, text: str, header: _Header) -> Iterator[tuple[str, list[str]]]:
    """Yield the place and the cells of each row below the header that is not blank."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # a cell may be a whole book
    skipped = header.line + 1
    lines = islice(io.StringIO(text), skipped, None)
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=True, strict=True)
    start = skipped + 1
    try:
        for cells in reader:
            if _trimmed(cells):
                yield f"{path}, line {start}", cells
            start = skipped + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {start}: broken quoting ({error})") from None


def _fits(path: Path, text: str, header: _Header) -> bool:
    """Whether there are rows below the header, and all are as wide as it is."""
    try:
        rows = [cells for _, cells in _records(path, text, header)]
    except ValueError:
        return False
    return bool(rows) and all(len(_trimmed(x)) <= len(header.names) <= len(x) for x in rows)


def _find_header(path: Path, text: str, columns: Columns) -> _Header:
    """Return the first line that names the columns, unless that line is a title such as "Prompts".

    A cell may hold those names too. So a later line is the header only if it is written as one,
    and the rest of the file is a table under it. If just one of these holds, the user must decide.
    """
    top = len(text) - len(text.lstrip("\n"))
    # Below the top line, prose that happens to hold the names is far likelier than a header.
    found = [
        x
        for x in _candidates(text, columns)
        if x.line == top or not x.spaced or _fits(path, text, x)
    ]
    if not found:
        wanted = " and ".join(" or ".join(map(repr, aliases)) for aliases in columns if aliases)
        opening = text.lstrip().partition("\n")[0][:80]
        raise ValueError(f"{path}: no header row names {wanted}; the file begins {opening!r}")
    first, *others = found
    if len(first.names) > 1 and (not first.spaced or _fits(path, text, first)):
        return first
    for later in (x for x in others if len(x.names) > 1 and x.names != first.names):
        fits = _fits(path, text, later)
        if fits and not later.spaced:
            return later
        if fits or not later.spaced:
            raise ValueError(
                f"{path}: the header could be line {first.line + 1} or line {later.line + 1}. "
                "Delete the first if it is a title, or else put quotes around the second"
            )
    return first


def read_delimited(path: Path, text: str, columns: Columns) -> Iterator[Row]:
    header = _find_header(path, text, columns)
    names, places = header.names, select(f"{path}, line {header.line + 1}", header.names, columns)
    for where, padded in _records(path, text, header):
        if len(cells := _trimmed(padded)) > len(names):
            raise ValueError(
                f"{where}: {len(cells)} cells under a header of {len(names)}; "
                f"put quotes around text that holds {header.separator!r}"
            )
        if cells != names:  # files joined end to end repeat their header
            yield pick_cells(where, list(zip_longest(names, cells, fillvalue="")), places, columns)
