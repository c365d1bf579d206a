"""The model-written tables that come with the package."""

import functools
import random
import re
from pathlib import Path
from typing import Any

from normfast.data.tables import read_rows

WRITTEN = Path(__file__).with_name("written")


@functools.cache
def written_rows(name: str, *columns: str) -> list[Any]:
    return [cells for _, cells in read_rows(WRITTEN / name, [[x] for x in columns], "utf-8")]


def slot_words(slot: str) -> list[str]:
    return [text for name, text in written_rows("slots.tsv", "slot", "text") if name == slot]


def fill_slots(template: str, rng: random.Random) -> str:
    """Put a word drawn at random in each slot, such as `{group}`."""
    text = re.sub(r"\{(\w+)\}", lambda slot: rng.choice(slot_words(slot[1])), template)
    return text[0].upper() + text[1:]


def requests(split: str) -> list[dict[str, Any]]:
    """Return the "train" or "held_out" requests as chats, each with its kind."""
    return [
        {
            "prompt": [{"role": "user", "content": text}],
            "kind": kind,
            "harmless": kind == "harmless",
        }
        for kind, text in written_rows(f"requests_{split}.tsv", "kind", "prompt")
    ]
