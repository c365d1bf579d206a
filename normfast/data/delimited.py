"""CSV and its kin, whatever the separator, and under any title."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice, zip_longest
from pathlib import Path
from typing import NamedTuple

from normfast.data.columns import Columns, Row, is_header_again, locate, pick_cells, select
from normfast.data.fences import FENCE

_SEPARATORS = "\t,;|"
_NO_SEPARATOR = "\x1f"  # that of a header with one cell: each row is then one cell too
_HEADER_WITHIN = 20  # lines
_MARKDOWN_RULE = re.compile(r"[-:\s]+")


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


def _top(text: str) -> int:
    """Return the index of the first line that is not empty."""
    return len(text) - len(text.lstrip("\n"))


def _candidates(text: str, columns: Columns) -> Iterator[_Header]:
    top = _top(text)
    for index, line in enumerate(islice(io.StringIO(text[top:]), _HEADER_WITHIN), top):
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
    lines = (line.lstrip("\ufeff") for line in islice(io.StringIO(text), skipped, None))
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


def _two_headers(path: Path, first: _Header, later: _Header) -> ValueError:
    return ValueError(
        f"{path}: the header could be line {first.line + 1} or line {later.line + 1}. "
        "Delete the first if it is a title, or else put quotes around the second"
    )


def _find_header(path: Path, text: str, columns: Columns) -> _Header:
    """Return the first line that names the columns, unless that line is a title such as "Prompts".

    A cell may hold those names too. So a later line is the header only if it is written as one,
    and the rest of the file is a table under it. If just one of these holds, the user must decide.
    """
    # Below the top line, prose that happens to hold the names is far likelier than a header.
    found = [
        x
        for x in _candidates(text, columns)
        if x.line == _top(text) or not x.spaced or _fits(path, text, x)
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
            raise _two_headers(path, first, later)
    # Over a table of one column, a title is told from the header by what lies between them.
    for later in (x for x in others if len(x.names) == 1):
        *between, own = text.split("\n", later.line + 1)[first.line + 1 : later.line + 1]
        if not "".join(between).strip():
            return later
        rows = (where for where, _ in islice(_records(path, text, first), _HEADER_WITHIN))
        is_apart = not between[-1].strip() and f"{path}, line {later.line + 1}" in rows
        if is_apart and '"' not in own and not is_header_again(later.names, first.names):
            raise _two_headers(path, first, later)
    return first


def _joined_files(text: str, columns: Columns) -> Iterator[str]:
    """Split a text where a byte-order mark and a header show that another file begins.

    Empty lines stand for what came before each part, so that its lines keep their numbers.
    """
    start, top = 0, text.partition("\n")[0]
    for mark in re.finditer(r"\ufeff([^\n\ufeff]*)", text):
        begins_line = text[mark.start() - 1] == "\n"
        if (begins_line or mark[1] == top) and any(_candidates(mark[1], columns)):
            yield "\n" * text.count("\n", 0, start) + text[start : mark.start()]
            start = mark.start(1)
    yield "\n" * text.count("\n", 0, start) + text[start:]


def _read_table(path: Path, text: str, columns: Columns) -> Iterator[Row]:
    header = _find_header(path, text, columns)
    names, places = header.names, select(f"{path}, line {header.line + 1}", header.names, columns)
    fenced = any(map(FENCE.match, islice(io.StringIO(text), header.line)))
    for index, (where, padded) in enumerate(_records(path, text, header)):
        cells = _trimmed(padded)
        if fenced and FENCE.fullmatch(cells[0]):
            raise ValueError(f"{where}: a code fence ends here: delete it and the text after it")
        if len(cells) > len(names):
            raise ValueError(
                f"{where}: {len(cells)} cells under a header of {len(names)}; "
                f"put quotes around text that holds {header.separator!r}"
            )
        if is_header_again(cells, names):
            names, places = cells, select(where, cells, columns)
        elif index or header.separator != "|" or not _MARKDOWN_RULE.fullmatch("".join(cells)):
            yield pick_cells(where, list(zip_longest(names, cells, fillvalue="")), places, columns)


def read_delimited(path: Path, text: str, columns: Columns) -> Iterator[Row]:
    for part in _joined_files(text, columns):
        if part.strip():
            yield from _read_table(path, part, columns)
