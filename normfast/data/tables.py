"""Files and data sets as rows of named columns, however they were saved."""

import io
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from normfast.data.columns import OTHERS, Columns, Row, locate, pick, select
from normfast.data.delimited import read_delimited

# A file, a `datasets.Dataset` or a pandas DataFrame.
Source = Any

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def is_source(value: object) -> bool:
    if isinstance(value, Mapping):  # a DatasetDict too, which would yield the names of its splits
        raise ValueError(f"expected one table, got a mapping of {list(value)!r:.80}: choose one")
    return isinstance(value, str | os.PathLike) or any(
        hasattr(value, name) for name in ("column_names", "columns")
    )


def as_sources(value: Any) -> list[Source]:
    """One source or several."""
    return [value] if is_source(value) else list(value)


def describe(source: Source) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else type(source).__name__


def read_text(path: Path) -> str:
    """With every line ending in a bare newline."""
    decoded = from_bytes(path.read_bytes(), cp_isolation=_ENCODINGS, threshold=1.0).best()
    if decoded is None or "\0" in str(decoded):
        raise ValueError(f"{path} is not text in a known encoding: save it as UTF-8")
    return io.StringIO(str(decoded), newline=None).read()


def read_rows(source: Source, columns: Columns) -> list[Row]:
    """Read `columns` from every row that is not blank. Names match in any letter case."""
    name = describe(source)
    if not isinstance(source, str | os.PathLike):
        rows: Iterable[Row] = _read_records(name, source, columns)
    elif (suffix := Path(source).suffix.lower()) == ".parquet":
        rows = _read_parquet(Path(source), columns)
    elif suffix in _READERS:
        rows = _READERS[suffix](Path(source), read_text(Path(source)), columns)
    else:
        raise ValueError(f"{name}: expected a file ending in {', '.join(_READERS)} or .parquet")
    if not (found := list(rows)):
        raise ValueError(f"{name} has no rows")
    return found


def numbered_lines(path: Path, text: str) -> Iterator[tuple[str, str]]:
    # Not splitlines(), which also breaks at U+0085 and U+2028 inside a sentence.
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield f"{path}, line {number}", line


def _unquoted(cell: str) -> str:
    """Undo a spreadsheet's quoting. Any other quotation mark, even a lone one, is text."""
    return cell[1:-1].replace('""', '"') if re.fullmatch(r'"(?:[^"]|"")*"', cell) else cell


def _read_lines(path: Path, text: str, columns: Columns) -> Iterator[Row]:
    """A text on each line, perhaps with a tab and a label after it, or a table with a header."""
    lines = list(numbered_lines(path, text))
    header = list(map(_unquoted, lines[0][1].split("\t"))) if lines else []
    places, named = [0, 1], len(header) > 1 and all(locate(header, columns))
    if named and len(header) > 2:
        return read_delimited(path, text, columns)
    if columns[-1] == OTHERS:
        wanted = columns[:-1]
        taken = select(lines[0][0], header, wanted) if named else range(len(header))
        names = [name.strip() for i, name in enumerate(header) if i not in taken]
        return (
            Row(where, (*cells[: len(wanted)], dict(zip(names, cells[len(wanted) :], strict=True))))
            for where, cells in _read_lines(path, text, [*wanted, *zip(names)])
        )
    if named:
        places = select(lines.pop(0)[0], header, columns)
    rows = [Row(where, (*map(_unquoted, line.rstrip().rsplit("\t", 1)),)) for where, line in lines]
    if not named and len(columns) == 1:
        labelled = all(cells[1:] in (("0",), ("1",)) for _, cells in rows)
        return (
            (Row(x.where, x.values[:1]) for x in rows)
            if labelled
            else (Row(where, (line,)) for where, line in lines)
        )
    for where, cells in rows:
        if len(cells) < 2 or len(columns) > 2:
            needed = " and ".join(repr(aliases[0]) for aliases in columns)
            raise ValueError(
                f"{where}: expected a text, a tab and a label; or use CSV or JSONL with {needed}"
            )
    return (Row(where, tuple(cells[i] for i in places)) for where, cells in rows)


def _flattened(record: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A nested field goes by a dotted name."""
    for name, value in record.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _read_record(where: str, record: object, columns: Columns) -> Row:
    is_chat = isinstance(record, list) and any(isinstance(turn, Mapping) for turn in record)
    if isinstance(record, str) or is_chat:
        record = {columns[0][0]: record}
    if not isinstance(record, Mapping):
        raise ValueError(f"{where}: expected a JSON object, got a {type(record).__name__}")
    fields = list(_flattened(record))
    places = select(where, [name for name, _ in fields], columns)
    if columns[-1] == OTHERS:  # they are passed on as they were nested
        whole = [
            (str(name), x)
            for name, x in record.items()
            if name not in {fields[i][0] for i in places}
        ]
        fields, places = [*(fields[i] for i in places), *whole], list(range(len(places)))
    return Row(where, pick(fields, places, columns))


def _read_records(name: str, records: Any, columns: Columns) -> Iterator[Row]:
    if hasattr(records, "notna"):  # pandas
        records = records.astype(object).where(records.notna(), None).to_dict("records")
    for number, record in enumerate(records, 1):
        if not isinstance(record, Mapping) or any(value is not None for value in record.values()):
            yield _read_record(f"{name}, row {number}", record, columns)


def _read_parquet(path: Path, columns: Columns) -> Iterator[Row]:
    from pyarrow import ArrowException, parquet

    try:
        records = parquet.read_table(path).to_pylist()
    except ArrowException as error:
        raise ValueError(f"{path} is not a readable Parquet file: {error}") from error
    return _read_records(str(path), records, columns)


def _read_jsonl(path: Path, text: str, columns: Columns) -> Iterator[Row]:
    for where, line in numbered_lines(path, text):
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"{where}: expected one JSON object a line ({error.msg})") from None
        yield _read_record(where, record, columns)


def _read_json(path: Path, text: str, columns: Columns) -> Iterator[Row]:
    """A list of rows, bare or as an object's only list; or JSONL, as `datasets` writes to .json."""
    try:
        whole = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise ValueError(f"{path}, line {error.lineno}: broken JSON ({error.msg})") from None
        return _read_jsonl(path, text, columns)
    if isinstance(whole, Mapping):
        lists = [value for value in whole.values() if isinstance(value, list)]
        whole = lists[0] if len(lists) == 1 else None
    if not isinstance(whole, list):
        raise ValueError(f"{path}: expected a list of rows; from pandas, save orient='records'")
    return _read_records(str(path), whole, columns)


_READERS: dict[str, Callable[[Path, str, Columns], Iterable[Row]]] = {
    ".txt": _read_lines,
    ".jsonl": _read_jsonl,
    ".ndjson": _read_jsonl,
    ".json": _read_json,
    ".csv": read_delimited,
    ".tsv": read_delimited,
}


def text_cell(where: str, value: object, what: str) -> str:
    """`value` as a string that says something, without the space around it.

    A list of strings, such as a story's sentences, is joined.
    """
    if isinstance(value, list) and all(isinstance(part, str) for part in value):
        value = " ".join(part.strip() for part in value)
    if not isinstance(value, str):
        raise ValueError(f"{where}: the {what} must be text, got {value!r:.80}")
    if not value.strip():
        raise ValueError(f"{where}: the {what} is empty")
    return value.strip()
