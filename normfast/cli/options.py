"""Options that several commands take."""

from collections.abc import Mapping, MutableMapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from normfast.data.labelled import Schema

FILE = "TXT, CSV, TSV, JSONL, JSON or Parquet."
_TABLES = "Reading the files"

DeviceOption = Annotated[
    str | None, Option(help="Such as cpu or cuda:1.", show_default="a CUDA GPU, or the CPU")
]
JsonlFile = Annotated[Path | None, Option(help="A new JSONL file.", show_default="stdout")]
Column = Annotated[str | None, Option(help="Its name in the files.", rich_help_panel=_TABLES)]
Encoding = Annotated[
    str | None, Option(help="Such as cp1251.", show_default="UTF-8", rich_help_panel=_TABLES)
]
BadLabels = Annotated[
    str | None, Option(help="Or its labels that count against a text, such as insult,threat.")
]
Values = Annotated[
    list[str] | None,
    Option(help="A label value that means this. Repeatable.", rich_help_panel=_TABLES),
]


def given(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Without the options left unset, which then take the function's own defaults."""
    return {name: value for name, value in arguments.items() if value not in (None, [])}


def parse_labels(labels: str | None) -> list[str] | None:
    return [label.strip() for label in labels.split(",")] if labels else None


def parse_stop(stop: str) -> str | None:
    return None if stop.lower() == "none" else stop


def take_schema(arguments: MutableMapping[str, Any]) -> Schema:
    """Move a command's column names and label values out of its arguments."""
    given = {field.name: arguments.pop(field.name, None) for field in fields(Schema)}
    return Schema(**{name: value for name, value in given.items() if value})
