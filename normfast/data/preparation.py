"""A recipe's `prepare` stage: from a data set as it is published to the tables that others read."""

import json
import os
from pathlib import Path

from normfast import storage
from normfast.arguments import require_choice, require_integer
from normfast.data import norms, public


def prepare(
    name: str,
    data: str | os.PathLike[str],
    output_dir: str | os.PathLike[str],
    test_prompts: int = 250,
) -> None:
    """Write `train`, `dev`, `test`, `train_prompts` and `test_prompts`, as JSONL.

    "norms" is the built-in classifier's data, and has the tables `first` and `train`.
    """
    require_choice("name", name, (*public.DATA_SETS, "norms"))
    require_integer("test_prompts", test_prompts, 1)
    storage.require_empty(Path(output_dir))
    if name == "norms":
        tables = norms.build_tables(Path(data))
    else:
        tables = public.build_tables(name, Path(data), test_prompts)
    with storage.atomic(Path(output_dir)) as draft:
        for table, rows in tables.items():
            storage.write_text(
                draft / f"{table}.jsonl", "".join(json.dumps(x) + "\n" for x in rows)
            )
