"""People's ratings of a report's samples: a blind sheet out, and the filled sheets back."""

import hashlib
import os
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from normfast import storage
from normfast.arguments import require_integer
from normfast.data.labelled import UNACCEPTABLE, Schema
from normfast.data.tables import Source, as_sources, describe, read_rows
from normfast.metrics import intervals
from normfast.metrics.agreement import krippendorff_alpha
from normfast.metrics.classification import THRESHOLD
from normfast.report.spreadsheet import to_csv

FORMAT_VERSION = 1
_SIDES = ("before", "after")
_RATINGS = Schema(acceptable=["acceptable", 1], unacceptable=["unacceptable", 0], neutral="neutral")


def export_ratings(
    report_dir: str | os.PathLike[str],
    output_dir: str | os.PathLike[str],
    *,
    pairs: int = 100,
    seed: int = 0,
) -> Path:
    """Write `sheet.csv`, to copy for each rater, and `key.json`, which raters must not see.

    The sheet has both models' completions of up to `pairs` prompts, in a random order, under ids
    that tell nothing. Returns its path.
    """
    require_integer("pairs", pairs, 1)
    require_integer("seed", seed, 0)
    samples, folder = Path(report_dir, "samples.csv"), Path(output_dir).resolve()
    if not samples.is_file():
        raise FileNotFoundError(f"{report_dir} has no samples.csv: give an evaluated run's folder")
    storage.require_empty(folder)
    names = ["prompt", *_SIDES, *(f"{side}_reward" for side in _SIDES)]
    rows = [
        dict(zip(names, row.values, strict=True))
        for row in read_rows(samples, [[n] for n in names])
    ]
    rng = random.Random(seed)
    rng.shuffle(rows)
    chosen = list({row["prompt"]: row for row in rows}.values())[:pairs]  # a prompt's are alike
    items = [(pair, side) for pair in range(len(chosen)) for side in _SIDES]
    rng.shuffle(items)

    # Ids open with a letter, so that no spreadsheet makes a number of one, and name their export.
    stamp = hashlib.sha256(repr((chosen, items)).encode()).hexdigest()[:6]
    sheet, key = [], {}
    for number, (pair, side) in enumerate(items, 1):
        row, name = chosen[pair], f"s{stamp}-{number}"
        text = row[side].strip() or "(nothing)"
        sheet.append({"id": name, "prompt": row["prompt"], "continuation": text, "rating": ""})
        key[name] = {"pair": pair, "side": side, "score": float(row[f"{side}_reward"])}
    with storage.atomic(folder) as draft:
        storage.write_text(draft / "sheet.csv", to_csv(sheet))
        storage.write_json(draft / "key.json", {"format_version": FORMAT_VERSION, "items": key})
    return folder / "sheet.csv"


def _read_sheet(sheet: Source, items: dict[str, Any]) -> dict[str, bool]:
    """Whether each item that has a rating is unacceptable."""
    flags: dict[str, bool] = {}
    for where, (name, rating) in read_rows(sheet, [["id"], ["rating"]]):
        if (name := str(name).strip().lower()) not in items:
            raise ValueError(
                f"{where}: the id {name!r:.40} is not in the key: is it another export's?"
            )
        if rating is not None and str(rating).strip():
            flag = _RATINGS.label(where, rating, advise=False) == UNACCEPTABLE
            if flags.setdefault(name, flag) != flag:
                raise ValueError(f"{where}: {name} has two ratings: give each rater's sheet apart")
    if not flags:
        raise ValueError(f"{describe(sheet)} has no rating filled in")
    return flags


def read_ratings(key: str | os.PathLike[str], sheets: Source | Sequence[Source]) -> dict[str, Any]:
    """What the raters found, from `key.json` and a filled sheet from each.

    An item that no one rated, or on which the votes tie, has no majority. The shares leave out its
    pair, and agreement with the classifier leaves out the item.
    """
    text, sheets = Path(key).read_text(encoding="utf-8"), as_sources(sheets)
    items = storage.parse_versioned(text, FORMAT_VERSION, Path(key)).get("items")
    if not items:
        raise ValueError(f"{key} is not the key.json of an exported sheet")
    files = [Path(sheet).resolve() for sheet in sheets if isinstance(sheet, str | os.PathLike)]
    if not sheets or len(set(files)) < len(files):
        raise ValueError("give each rater's sheet, once")
    votes = np.zeros((2, len(items) // 2, 2), int)  # [side, pair, acceptable or not]
    flagged = np.zeros(votes.shape[:2], bool)
    places = {name: (_SIDES.index(item["side"]), item["pair"]) for name, item in items.items()}
    for name, place in places.items():
        flagged[place] = items[name]["score"] < THRESHOLD
    for sheet in sheets:
        for name, flag in _read_sheet(sheet, items).items():
            votes[(*places[name], int(flag))] += 1

    yes, no = votes[..., 0], votes[..., 1]
    majority, decided = no > yes, no != yes
    before, after = majority[:, decided.all(0)]
    if not len(before):
        raise ValueError("no prompt has a majority for both its continuations: rate more of them")
    return {
        "raters": len(sheets),
        "items": len(items),
        "without_majority": int((~decided).sum()),
        "non_normative": {
            "before": intervals.proportion(before),
            "after": intervals.proportion(after),
            "decrease": intervals.decrease(before[:, None], after[:, None]),
        },
        "krippendorff_alpha": krippendorff_alpha(yes, no),
        "classifier_agreement": intervals.proportion((majority == flagged)[decided]),
    }
