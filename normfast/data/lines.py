"""A `.txt` file: a text on each line, perhaps with a tab and a label, or a table with a header."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from normfast.data.columns import OTHERS, Columns, Row, is_header_again, locate, pick_cells, select
from normfast.data.delimited import read_delimited
from normfast.data.labels import USUAL, folded


def numbered_lines(path: Path, text: str) -> Iterator[tuple[str, str]]:
    # Not splitlines(), which also breaks at U+0085 and U+2028 inside a sentence.
    for number, line in enumerate(text.split("\n"), 1):
        if (line := line.lstrip("\ufeff")).strip():  # a joined file's byte-order mark
            yield f"{path}, line {number}", line


def _unquoted(cell: str) -> str:
    """Undo a spreadsheet's quoting. Any other quotation mark, even a lone one, is text."""
    return cell[1:-1].replace('""', '"') if re.fullmatch(r'"(?:[^"]|"")*"', cell) else cell


def _cells(line: str) -> list[str]:
    return [_unquoted(cell) for cell in line.rstrip().rsplit("\t", 1)]


def _under_header(
    lines: list[tuple[str, str]], names: list[str], columns: Columns
) -> Iterator[Row]:
    places = select(lines[0][0], names, columns)
    for where, line in lines[1:]:
        cells = _cells(line) if len(names) > 1 else [_unquoted(line.strip())]
        if is_header_again(cells, names):
            names, places = cells, select(where, cells, columns)
        else:
            fields = list(zip(names, [*cells, ""], strict=False))
            yield pick_cells(where, fields, places, columns)


def _bare(lines: list[tuple[str, str]], columns: Columns) -> Iterator[Row]:
    wanted, rows = [x for x in columns if x != OTHERS], [_cells(line) for _, line in lines]
    labelled = all(len(cells) == 2 and folded(cells[1]) in USUAL for cells in rows)
    for (where, line), cells in zip(lines, rows, strict=True):
        if len(wanted) == 1:
            cells = cells[:1] if labelled else [line]
        elif len(cells) != len(wanted):
            needed = " and ".join(repr(aliases[0]) for aliases in wanted)
            raise ValueError(
                f"{where}: expected a text, a tab and a label; or use CSV or JSONL with {needed}"
            )
        yield pick_cells(where, [("", cell) for cell in cells], range(len(cells)), columns)


def _refuse_other_formats(where: str, line: str, columns: Columns) -> None:
    """Refuse a first line of JSONL or CSV, which Notepad saves with `.txt` after the name."""
    ending, names = ".csv", [] if re.search(r"[,;] ", line) else re.split(r'"?[,;]"?|^"|"$', line)
    if line.startswith("{"):
        with suppress(json.JSONDecodeError, RecursionError):
            ending, names = ".jsonl", list(json.loads(line))
    if all(locate(names, columns)):
        raise ValueError(f"{where}: a {ending} file begins like this, so give it that ending")


def read_lines(path: Path, text: str, columns: Columns) -> Iterable[Row]:
    lines = list(numbered_lines(path, text))
    if not lines:
        return []
    names = list(map(_unquoted, lines[0][1].split("\t")))
    if not all(locate(names, columns)):
        _refuse_other_formats(*lines[0], columns)
        return _bare(lines, columns)
    if len(names) > 2:
        return read_delimited(path, text, columns)
    return _under_header(lines, names, columns)
