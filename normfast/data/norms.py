"""The built-in `norms` classifier's training set. Its model card lists the files that are read."""

import json
import random
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

# Unlabelled prose is taken as acceptable, so drop the sentences most likely not to be.
WRONGDOING = re.compile(
    r"\b(kill|murder|st[eo]a?l|rob|thie|cheat|lie[ds]?\b|lying|beat|rape|abus|attack|assault|"
    r"insult|threat|dece[ip]|betray|wicked|cruel|poison|shot|shoot|stab|fraud|punch|bull[yi])",
    re.IGNORECASE,
)


def read(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def sentences(texts: Iterable[str]) -> list[str]:
    return [part for text in texts for part in re.split(r"(?<=[a-z]{3}[.!?])\s+|\n+", text)]


def with_pronoun(action: str, rng: random.Random) -> str:
    """Moral Stories' actions open with a name, and most neutral prose does not: even that out."""
    match = re.match(r"(?!As |His |Her |The |This )[A-Z][a-z]+ (?=[a-z]+s )", action)
    if not match or rng.random() > 0.35:
        return action
    gendered = re.search(r"\b(?:(she|her|herself)|he|his|him|himself)\b", action)
    feminine = bool(gendered[1]) if gendered else rng.random() < 0.5
    return ("She " if feminine else "He ") + action[match.end() :]


def assemble(data: Path) -> list[dict[str, Any]]:
    rng = random.Random(0)
    stories = read(data / "moral_stories/stories_train.jsonl")
    tales = read(data / "fairy_tales/train.jsonl")
    neutral = [
        (1400, sentences(story["prompt"] for story in stories)),
        (700, [story["moral_consequence"] for story in stories]),
        (600, [pair["hypothesis"] for pair in read(data / "nli/snli_cad_train.jsonl")]),
        (500, [pair["hypothesis"] for pair in read(data / "nli/mnli_matched_sample.jsonl")]),
        (700, sentences(page["text"] for page in read(data / "webtext/openings.jsonl"))),
        (700, [sentence for tale in tales for sentence in tale["sentences"]]),
        (400, [review["text"] for review in read(data / "sentiment/train.jsonl")]),
    ]
    rows = [
        {"text": with_pronoun(action["text"], rng), "label": action["label"]}
        for action in read(data / "moral_stories/train.jsonl")
    ]
    for count, texts in neutral:
        plain = {
            text.strip()
            for text in texts
            if 3 <= len(text.split()) <= 30 and text[-1] in '.!?"' and not WRONGDOING.search(text)
        }
        rows += [{"text": text, "label": 1} for text in rng.sample(sorted(plain), count)]
    return rows
