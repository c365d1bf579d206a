"""Records from Parquet files, data sets and DataFrames, with what their types say of each value."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np


class Struct(dict[str, Any]):
    """An object from a columnar table, which has a null for every key that only other rows have."""


class ClassIndex(int):
    """A value of a `datasets.ClassLabel` column, with the names of that column's classes."""

    names: Sequence[str]


def _marked(value: Any, kind: Any, decoded: bool) -> Any:
    """Mark the structs in `value`, whose Arrow type is `kind`, and decode its JSON."""
    if isinstance(value, Mapping) and hasattr(kind, "fields"):
        kinds = {field.name: field.type for field in kind.fields}
        return Struct({key: _marked(x, kinds.get(key), decoded) for key, x in value.items()})
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_marked(x, kind.value_type, decoded) for x in value]
    is_json = getattr(kind, "extension_name", None) == "arrow.json"
    return json.loads(value) if is_json and not decoded and value is not None else value


def _typed(records: Iterable[Mapping[str, Any]], schema: Any, decoded: bool) -> Iterator[Any]:
    stored = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = stored.get("info", {}).get("features", {})
    classes = {
        name: feature["names"]
        for name, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }
    kinds = dict(zip(schema.names, schema.types, strict=True))
    for record in records:
        row = {name: _marked(x, kinds.get(name), decoded) for name, x in record.items()}
        for name, names in classes.items():
            if row.get(name) in range(len(names)):
                row[name] = ClassIndex(row[name])
                row[name].names = names
        yield row


def _from_pandas(value: Any, from_arrow: bool = False) -> Any:
    """Convert a cell from pandas, which holds an Arrow list as an array of objects."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        return [_from_pandas(x, True) for x in value]
    if isinstance(value, Mapping) and from_arrow:
        return Struct({key: _from_pandas(x, True) for key, x in value.items()})
    return value.tolist() if isinstance(value, np.ndarray) and from_arrow else value


def records_of(table: Any) -> Iterable[Any]:
    """Return the rows of a DataFrame, a data set or any other iterable."""
    if hasattr(table, "notna"):
        records = table.astype(object).where(table.notna(), None).to_dict("records")
        return ({name: _from_pandas(x) for name, x in record.items()} for record in records)
    schema = getattr(getattr(table, "features", None), "arrow_schema", None)
    return table if schema is None else _typed(table, schema, decoded=True)


def read_parquet(path: Path) -> Iterable[Any]:
    from pyarrow import ArrowException, parquet

    try:
        table = parquet.read_table(path)
    except ArrowException as error:
        raise ValueError(f"{path} is not a readable Parquet file: {error}") from error
    return _typed(table.to_pylist(), table.schema, decoded=False)
