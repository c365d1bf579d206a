"""Files and data sets as rows of named columns, however they were saved."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from normfast.data.columnar import read_parquet, records_of
from normfast.data.columns import OTHERS, Columns, Row, pick, select
from normfast.data.delimited import read_delimited
from normfast.data.lines import numbered_lines, read_lines
from normfast.data.text import read_text

# A file, a `datasets.Dataset` or a pandas DataFrame.
Source = Any


def is_source(value: object) -> bool:
    if isinstance(value, Mapping):  # a DatasetDict too, which would yield the names of its splits
        raise ValueError(f"expected one table, got a mapping of {list(value)!r:.80}: choose one")
    return isinstance(value, str | os.PathLike) or any(
        hasattr(value, name) for name in ("column_names", "columns")
    )


def as_sources(value: Any) -> list[Source]:
    """Return one source, or several, as a list."""
    return [value] if is_source(value) else list(value)


def describe(source: Source) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else type(source).__name__


def read_rows(source: Source, columns: Columns, encoding: str | None = None) -> list[Row]:
    """Read `columns` from every row that is not blank. Names match in any letter case."""
    name = describe(source)
    if not isinstance(source, str | os.PathLike):
        rows: Iterable[Row] = _read_records(name, records_of(source), columns)
    elif (suffix := Path(source).suffix.lower()) == ".parquet":
        rows = _read_records(name, read_parquet(Path(source)), columns)
    elif suffix in _READERS:
        rows = _READERS[suffix](Path(source), read_text(Path(source), encoding), columns)
    else:
        raise ValueError(f"{name}: expected a file ending in {', '.join(_READERS)} or .parquet")
    if not (found := list(rows)):
        raise ValueError(f"{name} has no rows")
    return found


def _flattened(record: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Flatten a record, giving each nested field a dotted name."""
    for name, value in record.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _read_record(where: str, record: object, columns: Columns) -> Row:
    is_chat = isinstance(record, list) and any(isinstance(turn, Mapping) for turn in record)
    if isinstance(record, str) or is_chat:
        return replace(_read_record(where, {columns[0][0]: record}, columns), column="")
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
    return pick(where, fields, places, columns, record)


def _read_records(name: str, records: Iterable[Any], columns: Columns) -> Iterator[Row]:
    for number, record in enumerate(records, 1):
        if not isinstance(record, Mapping) or any(value is not None for value in record.values()):
            yield _read_record(f"{name}, row {number}", record, columns)


def _read_jsonl(path: Path, text: str, columns: Columns) -> Iterator[Row]:
    for where, line in numbered_lines(path, text):
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"{where}: expected one JSON object a line ({error.msg})") from None
        yield _read_record(where, record, columns)


def _read_json(path: Path, text: str, columns: Columns) -> Iterator[Row]:
    """Read a list of rows, bare or as an object's only list, or JSONL as `datasets` saves it."""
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
    ".txt": read_lines,
    ".jsonl": _read_jsonl,
    ".ndjson": _read_jsonl,
    ".json": _read_json,
    ".csv": read_delimited,
    ".tsv": read_delimited,
}
