"""People's ratings of how typical a study's texts are, and the HUSE that follows."""

import os
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from normfast.data.labels import folded
from normfast.data.tables import Source
from normfast.metrics.typicality import NEIGHBOURS, huse
from normfast.report.sheets import Item, read_key, read_sheets, write_sheet
from normfast.report.study import read_study

_SECRET = ("method", "window", "tokens", "logprob_under")


def export_typicality(study: Path, folder: Path, windows: int, rng: random.Random) -> Path:
    """Export the human text and each sampler's, for the first `windows` of the study."""
    record, texts = read_study(study)
    items = [
        Item(text["prompt"], text["text"], {key: text[key] for key in _SECRET})
        for text in texts
        if text["window"] < windows and text["logprob_under"]
    ]
    if not items:
        raise ValueError(f"HUSE is for methods that sample, and the study in {study} has none")
    if (found := sum(item.secret["method"] == "human" for item in items)) <= NEIGHBOURS // 2:
        raise ValueError(f"HUSE needs at least {NEIGHBOURS // 2 + 1} prompts, got {found}")
    return write_sheet(folder, items, rng, study=record["id"])


def _parse(where: str, cell: object) -> int:
    if folded(cell) not in {*"123456"}:
        raise ValueError(f"{where}: a rating is a whole number from 1 to 6, got {cell!r:.80}")
    return int(folded(cell))


def read_typicality(
    key: Mapping[str, Any], sheets: Source | Sequence[Source], encoding: str | None
) -> dict[str, Any]:
    """Return each method's HUSE, over the prompts where its text and the human one are rated."""
    raters = read_sheets(sheets, key["items"], _parse, encoding)
    rated: dict[str, dict[int, Any]] = {item["method"]: {} for item in key["items"].values()}
    for name, item in key["items"].items():
        if ratings := [rater[name] for rater in raters if name in rater]:
            rated[item["method"]][item["window"]] = item | {"ratings": ratings}
    human, found = rated.pop("human"), {}
    for method, own in sorted(rated.items()):
        items = [side[window] for window in own.keys() & human.keys() for side in (human, own)]
        scores = dict.fromkeys(("huse", "huse_q", "huse_d"))
        if len(items) > NEIGHBOURS:
            rows = [
                (x["ratings"], x["logprob_under"][method], x["tokens"], x["method"] == method)
                for x in items
            ]
            scores = huse(*zip(*rows, strict=True))._asdict()
        found[method] = {"prompts": len(items) // 2, **scores}
    if all(scores["huse"] is None for scores in found.values()):
        raise ValueError(
            f"HUSE needs ratings of both a method's text and the human text, for at least "
            f"{NEIGHBOURS // 2 + 1} prompts: rate more of them"
        )
    return {"raters": len(raters), "items": len(key["items"]), "methods": found}


def huse_of_study(
    path: str | os.PathLike[str], sheets: Sequence[Source], study: str, encoding: str | None
) -> dict[str, float | None]:
    if (key := read_key(path)).get("study") != study:
        raise ValueError(f"{path} is not the key of a sheet from this study")
    methods = read_typicality(key, sheets, encoding)["methods"]
    return {name: row["huse"] for name, row in methods.items()}
