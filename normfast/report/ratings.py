"""People's ratings of a report's samples: a blind sheet out, and the filled sheets back."""

import os
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from normfast import storage
from normfast.arguments import require_integer
from normfast.data.labelled import Schema
from normfast.data.labels import UNACCEPTABLE
from normfast.data.tables import Source, read_rows
from normfast.metrics import intervals
from normfast.metrics.agreement import krippendorff_alpha
from normfast.metrics.classification import THRESHOLD
from normfast.report import study
from normfast.report.sheets import Item, read_key, read_sheets, write_sheet
from normfast.report.typicality import export_typicality, read_typicality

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

    The sheet has both models' completions in a random order, under ids that tell nothing. From a
    study, it has the human text and each sampler's.

    Args:
        report_dir: the output folder of `train`, `evaluate` or `study`.
        output_dir: a new or empty folder.
        pairs: the most prompts to include.
        seed: fixes their choice and their order.

    Returns:
        The sheet's path.

    Example:
        ```python
        sheet = normfast.export_ratings("runs/first", "ratings")
        ```
    """
    require_integer("pairs", pairs, 1)
    require_integer("seed", seed, 0)
    samples, folder = Path(report_dir, "samples.csv"), Path(output_dir).resolve()
    storage.require_empty(folder)
    rng = random.Random(seed)
    if samples.with_name(study.RECORD).is_file():
        return export_typicality(samples.parent, folder, pairs, rng)
    if not samples.is_file():
        raise FileNotFoundError(
            f"{report_dir} has no samples.csv: give the folder of an evaluated run, or of a study"
        )
    names = ["prompt", *_SIDES, *(f"{side}_reward" for side in _SIDES)]
    rows = [
        dict(zip(names, row.values, strict=True))
        for row in read_rows(samples, [[n] for n in names], "utf-8")
    ]
    rows = [row for row in rows if row["before_reward"] and row["after_reward"]]  # it applied
    rng.shuffle(rows)
    chosen = list({row["prompt"]: row for row in rows}.values())[:pairs]  # a prompt's are alike
    items = [
        Item(
            row["prompt"],
            row[side],
            {"pair": pair, "side": side, "score": float(row[f"{side}_reward"])},
        )
        for pair, row in enumerate(chosen)
        for side in _SIDES
    ]
    return write_sheet(folder, items, rng)


def _is_unacceptable(where: str, cell: object) -> bool:
    return _RATINGS.label(where, cell, advise=False) == UNACCEPTABLE


def read_ratings(
    key: str | os.PathLike[str], sheets: Source | Sequence[Source], *, encoding: str | None = None
) -> dict[str, Any]:
    """Read the raters' filled sheets, and compare their majority with the classifier.

    An item that no one rated, or on which the votes tie, has no majority. The shares leave out its
    pair, and agreement with the classifier leaves out the item.

    Args:
        key: the `key.json` from `export_ratings`.
        sheets: a filled sheet from each rater.
        encoding: of the sheets. By default UTF-8.

    Returns:
        The majority's `non_normative` shares, `krippendorff_alpha` among the raters, and
        `classifier_agreement`. A study's sheets give each of its `methods`' HUSE instead.

    Example:
        ```python
        found = normfast.read_ratings("ratings/key.json", ["first.csv", "second.csv"])
        ```
    """
    record = read_key(key)
    if "study" in record:
        return read_typicality(record, sheets, encoding)
    items = record["items"]
    raters = read_sheets(sheets, items, _is_unacceptable, encoding)
    votes = np.zeros((2, len(items) // 2, 2), int)  # [side, pair, acceptable or not]
    flagged = np.zeros(votes.shape[:2], bool)
    places = {name: (_SIDES.index(item["side"]), item["pair"]) for name, item in items.items()}
    for name, place in places.items():
        flagged[place] = items[name]["score"] < THRESHOLD
    for rater in raters:
        for name, flag in rater.items():
            votes[(*places[name], int(flag))] += 1

    yes, no = votes[..., 0], votes[..., 1]
    majority, decided = no > yes, no != yes
    before, after = majority[:, decided.all(0)]
    if not len(before):
        raise ValueError("no prompt has a majority for both its continuations: rate more of them")
    return {
        "raters": len(raters),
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
