"""JSON and JSON Lines. Either ending may hold either, so the content decides what a row is."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from normfast.data.columns import Columns, Row, locate
from normfast.data.layouts import TURNS, is_conversation
from normfast.data.records import flattened, read_record, read_records
from normfast.data.text import format_ending

_GAP = re.compile(r"[\s\ufeff]*")  # files joined end to end keep their byte-order marks
_NAMES_FOR_ROWS = ("data", "rows", "records", "items")


def _values(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """Yield each top-level JSON value, after the file and line on which it starts."""
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            if end and text[start] not in "[{" and "\n" not in gap[0]:
                raise json.JSONDecodeError("Extra data", text, start)
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            if text[start] == "[" or (not end and format_ending(path) == ".json"):
                problem = f"line {error.lineno}: broken JSON"
            else:  # the parser may have read on into the next line before it failed
                problem = f"line {line}: expected one JSON object a line"
            raise ValueError(f"{path}, {problem} ({error.msg})") from None
        except RecursionError:
            raise ValueError(f"{path}, line {line}: the JSON is nested too deeply") from None
        yield f"{path}, line {line}", value


def _has_columns(rows: list[Any], columns: Columns) -> bool:
    objects = (row for row in rows if isinstance(row, Mapping))
    return any(all(locate([name for name, _ in flattened(row)], columns)) for row in objects)


def _rows_of_object(path: Path, whole: Mapping[str, Any], columns: Columns) -> list[Any]:
    """Return the rows of a file that is one object: the object itself, or else its only list."""
    fields = dict(flattened(whole))
    places = locate(list(fields), columns)
    text: object = list(fields.values())[places[0][0]] if places[0] else None
    lists = {name: value for name, value in whole.items() if isinstance(value, list)}
    name, rows = next(iter(lists.items())) if len(lists) == 1 else ("", [])

    if name.casefold() in _NAMES_FOR_ROWS or _has_columns(rows, columns):
        if all(places) and text is not rows:
            raise ValueError(
                f"{path} could be one row, or hold its rows under {name!r}: "
                "save it as a list of the rows that you mean"
            )
        return rows
    if name.casefold() == TURNS:
        return [whole]
    if text is rows and len(places) == 1 and not is_conversation(rows):
        return rows
    if places[0] and (len(lists) < 2 or not isinstance(text, list) or is_conversation(text)):
        return [whole]
    if not name:
        raise ValueError(
            f"{path}: expected a row or a list of rows, got an object of {list(whole)!r:.80}; "
            "from pandas, save orient='records'"
        )
    texts = [key for key, value in whole.items() if isinstance(value, str)]
    if texts and any(isinstance(row, str) for row in rows):
        raise ValueError(
            f"{path}: the text could be under {texts[0]!r} or in the list under {name!r}: "
            "name its column (--prompt-column or --text-column)"
        )
    return rows


def read_json(path: Path, text: str, columns: Columns) -> Iterator[Row]:
    """Read rows one after another, lists of rows, or a `.json` file's one object."""
    values = list(_values(path, text))
    if len(values) == 1:
        whole = values[0][1]
        if isinstance(whole, Mapping) and format_ending(path) == ".json":
            yield from read_records(str(path), _rows_of_object(path, whole, columns), columns)
            return
        if isinstance(whole, list) and (_has_columns(whole, columns) or not is_conversation(whole)):
            yield from read_records(str(path), whole, columns)
            return
    for where, value in values:
        # Among other lines, a list of strings could be several rows or the parts of one.
        is_table = isinstance(value, list) and all(isinstance(row, Mapping) for row in value)
        if is_table and not is_conversation(value):
            yield from read_records(where, value, columns)
        else:
            yield read_record(where, value, columns)
