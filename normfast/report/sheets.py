"""Blind rating sheets and their keys, whatever is rated."""

import hashlib
import os
import random
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from normfast import storage
from normfast.data.tables import Source, as_sources, describe, read_rows
from normfast.report.spreadsheet import to_csv

FORMAT_VERSION = 1

Rating = TypeVar("Rating")


class Item(NamedTuple):
    prompt: str
    text: str
    secret: dict[str, Any]  # its entry in the key


def write_sheet(folder: Path, items: Sequence[Item], rng: random.Random, **about: Any) -> Path:
    """Write `sheet.csv`, in a random order under ids that tell nothing, and `key.json`."""
    items = rng.sample(items, len(items))
    # Ids open with a letter, so that no spreadsheet makes a number of one, and name their export.
    stamp = hashlib.sha256(repr(items).encode()).hexdigest()[:6]
    named = {f"s{stamp}-{number}": item for number, item in enumerate(items, 1)}
    sheet = [
        {
            "id": name,
            "prompt": x.prompt,
            "continuation": x.text.strip() or "(nothing)",
            "rating": "",
        }
        for name, x in named.items()
    ]
    key = {"format_version": FORMAT_VERSION, **about}
    with storage.atomic(folder) as draft:
        storage.write_text(draft / "sheet.csv", to_csv(sheet))
        storage.write_json(draft / "key.json", key | {"items": {n: named[n].secret for n in named}})
    return folder / "sheet.csv"


def read_key(path: str | os.PathLike[str]) -> dict[str, Any]:
    key = storage.parse_versioned(
        Path(path).read_text(encoding="utf-8"), FORMAT_VERSION, Path(path)
    )
    if not key.get("items"):
        raise ValueError(f"{path} is not the key.json of an exported sheet")
    return key


def _read_sheet(
    sheet: Source,
    items: Mapping[str, Any],
    parse: Callable[[str, Any], Rating],
    encoding: str | None,
) -> dict[str, Rating]:
    ratings: dict[str, Rating] = {}
    for where, (name, cell) in read_rows(sheet, [["id"], ["rating"]], encoding):
        if (name := str(name).strip().lower()) not in items:
            raise ValueError(
                f"{where}: the id {name!r:.40} is not in the key: is it another export's?"
            )
        if cell is not None and str(cell).strip():
            rating = parse(where, cell)
            if ratings.setdefault(name, rating) != rating:
                raise ValueError(f"{where}: {name} has two ratings: give each rater's sheet apart")
    if not ratings:
        raise ValueError(f"{describe(sheet)} has no rating filled in")
    return ratings


def read_sheets(
    sheets: Source | Sequence[Source],
    items: Mapping[str, Any],
    parse: Callable[[str, Any], Rating],
    encoding: str | None,
) -> list[dict[str, Rating]]:
    """Return, for each rater, `parse(where, cell)` of each item that they rated."""
    sheets = as_sources(sheets)
    files = [Path(sheet).resolve() for sheet in sheets if isinstance(sheet, str | os.PathLike)]
    if not sheets or len(set(files)) < len(files):
        raise ValueError("give each rater's sheet, once")
    return [_read_sheet(sheet, items, parse, encoding) for sheet in sheets]
