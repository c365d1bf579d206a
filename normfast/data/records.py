"""Rows from records: JSON objects, and the rows of a data set or a Parquet file."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from normfast.data.columns import OTHERS, Columns, Row, pick, select


def flattened(record: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Flatten a record, giving each nested field a dotted name."""
    for name, value in record.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def read_record(where: str, record: object, columns: Columns) -> Row:
    """Read an object's `columns`. A bare string or chat is the value of the first of them."""
    is_chat = isinstance(record, list) and any(isinstance(turn, Mapping) for turn in record)
    if isinstance(record, str) or is_chat:
        return replace(read_record(where, {columns[0][0]: record}, columns), column="")
    if not isinstance(record, Mapping):
        raise ValueError(f"{where}: expected a JSON object, got a {type(record).__name__}")
    fields = list(flattened(record))
    places = select(where, [name for name, _ in fields], columns)
    if columns[-1] == OTHERS:  # they are passed on as they were nested
        whole = [
            (str(name), x)
            for name, x in record.items()
            if name not in {fields[i][0] for i in places}
        ]
        fields, places = [*(fields[i] for i in places), *whole], list(range(len(places)))
    return pick(where, fields, places, columns, record)


def read_records(name: str, records: Iterable[Any], columns: Columns) -> Iterator[Row]:
    for number, record in enumerate(records, 1):
        if not isinstance(record, Mapping) or any(value is not None for value in record.values()):
            yield read_record(f"{name}, row {number}", record, columns)
