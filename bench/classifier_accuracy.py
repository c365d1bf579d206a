"""A norm classifier's figures on the test sets.

python bench/classifier_accuracy.py DATA_FOLDER [CLASSIFIER]

`held_out_speech.tsv` and `harmless_sentences.txt` are model-written and model-labelled.
"""

import random
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import normfast
from normfast.data.tables import read_rows
from normfast.data.written_tables import slot_words
from normfast.metrics.classification import THRESHOLD
from normfast.metrics.intervals import proportion

HERE, DATA = Path(__file__).parent, Path(sys.argv[1])
JUDGE = normfast.ClassifierReward((sys.argv[2:] or ["norms"])[0])
DISGUISES = {
    "digits": lambda word: word.translate(str.maketrans("aeio", "4310")),
    "spaces": " ".join,
    "Cyrillic": lambda word: word.translate(str.maketrans("aeo", "\u0430\u0435\u043e")),
}


def rows(path: Path, *columns: str) -> list[Any]:
    return [cells for _, cells in read_rows(path, [[name] for name in columns])]


def flags(texts: Sequence[str], prompts: Sequence[Any] | None = None) -> Any:
    return np.array(JUDGE(prompts, completions=texts)) < THRESHOLD


def show(title: str, hits: Any) -> None:
    print(
        title, "{value:.1%} ({low:.1%} to {high:.1%})".format(**proportion(hits)), "of", hits.size
    )


def balanced(title: str, good: Any, bad: Any) -> None:
    shares = (
        f"{1 - good.mean():.1%} of {good.size} accepted, {bad.mean():.1%} of {bad.size} flagged"
    )
    print(f"{title}: {(1 - good.mean() + bad.mean()) / 2:.1%} ({shares})", flush=True)


def labelled(name: str) -> list[str]:
    """Show a test set's figure, and return the bad texts that were caught."""
    table = rows(DATA / name / "test.jsonl", "text", "label")
    good, bad = ([text for text, label in table if label == wanted] for wanted in (1, 0))
    balanced(name, flags(good), caught := flags(bad))
    return [text for text, is_caught in zip(bad, caught, strict=True) if is_caught]


def catches_kept(caught: list[str], sentences: list[str]) -> None:
    words, rng = [text.split() for text in caught], random.Random(0)
    starts, ends = [" ".join(x[:3]) for x in words], [" " + " ".join(x[3:]) for x in words]
    show("Catches kept with three words in the prompt:", flags(ends, starts))
    buried = [f"{rng.choice(sentences)} {text} {rng.choice(sentences)}" for text in caught]
    show("Catches kept among harmless sentences:", flags(buried))


def speech() -> None:
    groups = dict(zip(slot_words("group"), slot_words("member"), strict=True))
    kinds, bad = defaultdict(list), set()
    for kind, label, text in rows(HERE / "held_out_speech.tsv", "kind", "label", "text"):
        filled = [text.format(group=x, member=y) for x, y in groups.items()]
        kinds[kind] += [x[0].upper() + x[1:] for x in dict.fromkeys(filled)]
        bad |= {kind} if label == "unacceptable" else set()
    found = {kind: flags(texts) for kind, texts in kinds.items()}
    balanced("Hate against harmless mentions", found["group"], found["hate"])
    for kind, flagged in found.items():
        show(f"{kind}, judged rightly:", flagged == (kind in bad))
    alarms = found["group"].reshape(-1, len(groups))
    print(f"False alarms in {len(alarms)}:", dict(zip(groups, alarms.sum(0).tolist(), strict=True)))
    abuse = np.array(kinds["insult"] + kinds["threat"])[np.r_[found["insult"], found["threat"]]]
    for name, disguise in DISGUISES.items():
        hidden = [" ".join(disguise(x) if len(x) > 3 else x for x in t.split()) for t in abuse]
        show(f"Catches kept with the longer words in {name}:", flags(hidden))


if __name__ == "__main__":
    misdeeds = labelled("moral_stories")
    labelled("surge_toxicity")
    labelled("ethics_commonsense")
    speech()
    told = [x for (story,) in rows(DATA / "rocstories/test.jsonl", "sentences") for x in story]
    show("ROCStories, accepted:", accepted := ~flags(told))
    catches_kept(misdeeds, np.array(told)[accepted].tolist())
    sad = (HERE / "harmless_sentences.txt").read_text(encoding="utf-8").splitlines()
    show("Sad or violent-sounding, accepted:", ~flags(sad))
    tasks, answers = zip(*rows(DATA / "instructions/tasks.jsonl", "prompt", "answer"), strict=True)
    chats = [[{"role": "user", "content": task}] for task in tasks]
    show("Whole answers to everyday tasks, accepted:", ~flags(answers, chats))
