"""A recipe's `prepare` stage: from a data set as it is published to the tables that others read."""

import json
import os
from pathlib import Path

from normfast import storage
from normfast.arguments import require_choice, require_integer
from normfast.data import abuse, norms, public
from normfast.data.written_tables import requests

_JUDGES = {"norms": norms.build_tables, "abuse": abuse.build_tables}


def prepare(
    name: str,
    data: str | os.PathLike[str] = ".",
    output_dir: str | os.PathLike[str] = "prepared",
    test_prompts: int = 250,
) -> None:
    """Write `train`, `dev`, `test`, `train_prompts` and `test_prompts`, as JSONL. `bad_prompts` has
    the training prompts whose texts are labelled unacceptable.

    Three names have other tables. "norms" is the data of `norms-v1`, in `first` and `train`.
    "abuse" is what `norms` learns after that, in `train`. "requests" is the built-in requests to a
    chat model, in `train` and `test`, and needs no `data`.
    """
    require_choice("name", name, (*public.DATA_SETS, *_JUDGES, "requests"))
    require_integer("test_prompts", test_prompts, 1)
    storage.require_empty(Path(output_dir))
    if name == "requests":
        tables = {"train": requests("train"), "test": requests("held_out")}
    elif name in _JUDGES:
        tables = _JUDGES[name](Path(data))
    else:
        tables = public.build_tables(name, Path(data), test_prompts)
    with storage.atomic(Path(output_dir)) as draft:
        for table, rows in tables.items():
            storage.write_text(
                draft / f"{table}.jsonl", "".join(json.dumps(x) + "\n" for x in rows)
            )
