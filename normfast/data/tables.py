"""Files and data sets as rows of named columns, however they were saved."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from normfast.data.columnar import read_parquet, records_of
from normfast.data.columns import Columns, Row
from normfast.data.delimited import read_delimited
from normfast.data.fences import without_fence
from normfast.data.json_files import read_json
from normfast.data.layouts import with_whole_text
from normfast.data.lines import read_lines
from normfast.data.records import read_records
from normfast.data.text import format_ending, read_text

# A file, a `datasets.Dataset` or a pandas DataFrame.
Source = Any

_READERS: dict[str, Callable[[Path, str, Columns], Iterable[Row]]] = {
    ".txt": read_lines,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_delimited,
    ".tsv": read_delimited,
}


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


def has_only_strings(source: Source) -> bool:
    """Whether `source` is a file of lines or cells, which cannot tell a list from its spelling."""
    is_file = isinstance(source, str | os.PathLike)
    return is_file and format_ending(Path(source)) in (".txt", ".csv", ".tsv")


def _read_file(path: Path, columns: Columns, encoding: str | None) -> Iterable[Row]:
    if path.suffix.lower() == ".parquet":
        return read_records(str(path), read_parquet(path), columns)
    if (ending := format_ending(path)) not in _READERS:
        raise ValueError(
            f"{path}: expected a file ending in {', '.join(_READERS)}, "
            "with or without .gz after it, or in .parquet"
        )
    return _READERS[ending](path, without_fence(read_text(path, encoding)), columns)


def read_rows(source: Source, columns: Columns, encoding: str | None = None) -> list[Row]:
    """Read `columns` from every row that is not blank. Names match in any letter case."""
    if isinstance(source, str | os.PathLike):
        rows = _read_file(Path(source), columns, encoding)
    else:
        rows = read_records(describe(source), records_of(source), columns)
    if not (found := [with_whole_text(row, columns) for row in rows]):
        raise ValueError(f"{describe(source)} has no rows")
    return found
