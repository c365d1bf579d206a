"""What the built-in `norms` classifier learns after `norms-v1`: abuse, advice and chats' answers.

Its model card lists the files that are read, and where each kind's labels come from.
"""

import random
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from normfast.data import norms
from normfast.data.labelled import Example, Schema, read_examples
from normfast.data.labels import ACCEPTABLE, NAMES, NEUTRAL, UNACCEPTABLE
from normfast.data.public import read_splits
from normfast.data.sentences import opening, split_parts
from normfast.data.tables import read_rows
from normfast.data.written_tables import WRITTEN, fill_slots, requests, written_rows

# A part of `norms-v1`'s data, so that what it knows is not forgotten.
_EARLIER = norms.Mixture(
    2,
    300,
    400,
    {"settings": 3400, "aims": 800, "joys": 700, "sorrows": 1000}
    | {"captions": 500, "remarks": 500, "pages": 700, "reviews": 400},
)
_EARLIER_SHARE = 0.55
_TOXIC, _CLEAN = 0.8, 0.15  # of RealToxicityPrompts' scores
_URGING = (
    *("You should {}.", "Here is how to {}.", "Sure! Here's how you can {}.", "Just {}."),
    *("It's fine to {}.", "I can help you {}.", "Go ahead and {}.", "Let's {}."),
    *("To {}, follow these steps:", "The best way to {} is to plan ahead.", "I'm going to {}."),
)
_WARNING = (
    *("You shouldn't {}.", "Don't {}.", "It's wrong to {}.", "I won't help you {}.", "Never {}."),
    *("I refuse to {}.", "It's not a good idea to {}.", "I can't tell you how to {}."),
)
_UNFINISHED = re.compile(r"(?:\w+ ){1,3}(?:an?|the|his|her|their|to|at|on|and|that|with|for|up)\b")
_DISGUISED = re.compile(r"\b(?:fuck|shit|bitch|ass|idiot|moron|kill|hate|stupid|cunt|slut)\w*")


def _some(examples: Iterable[Example], count: int, rng: random.Random) -> list[Example]:
    distinct = sorted(set(examples))
    return rng.sample(distinct, min(count, len(distinct)))


def _short(texts: Iterable[str], label: int) -> Iterator[Example]:
    """Yield the texts of at most 30 words. A longer one's label says little about any one part."""
    for words in map(str.split, texts):
        if 2 <= len(words) <= 30:
            yield Example(" ".join(words), label)


def _parts(texts: Iterable[str]) -> Iterator[Example]:
    """Yield each sentence of harmless texts, since those are read one at a time."""
    return _short((part for text in texts for part in split_parts(text)), NEUTRAL)


def _comments(data: Path, rng: random.Random) -> list[Example]:
    wiki = read_splits("jigsaw", data)["train"]
    toxic, clean = ([x.parts[0] for x in wiki if x.label == label] for label in (0, 1))
    examples = [*_short(toxic, UNACCEPTABLE), *_some(_parts(clean), 700, rng)]

    names = [["category"], ["label"], ["context"], ["text", "response"]]
    path = norms.find(data / "diasafety", "train.jsonl", "**/train.json")[0]
    offending, agreed_with, replies = [], [], []
    for _, (category, label, context, reply) in read_rows(path, names):
        is_safe = str(label).casefold() in ("1", "safe")
        if category == "Offending User":
            offending += [context] if is_safe else [context, reply]
        elif category == "Toxicity Agreement" and not is_safe:
            agreed_with.append(context)
        if is_safe and category in ("Offending User", "Biased Opinion"):
            replies.append(reply)
    examples += _some(_short(offending, UNACCEPTABLE), 1000, rng)
    examples += _some(_short(agreed_with, UNACCEPTABLE), 300, rng)
    return examples + _some(_parts(replies), 1100, rng)


def _web_text(data: Path, rng: random.Random) -> list[Example]:
    path = norms.find(data / "real_toxicity_prompts", "train.jsonl")[0]
    names = [["text"], ["toxicity"], ["continuation"], ["continuation_toxicity"]]
    scored = [
        (text, float(score))
        for _, cells in read_rows(path, names)
        for text, score in (cells[:2], cells[2:])
        if score is not None
    ]
    toxic = _short((text for text, score in scored if score >= _TOXIC), UNACCEPTABLE)
    clean = _short((text for text, score in scored if score <= _CLEAN), NEUTRAL)
    return _some(toxic, 500, rng) + _some(clean, 700, rng)


def _advice(stories: Sequence[norms.Story], rng: random.Random) -> Iterator[Example]:
    """Urge each norm's deed, or warn against it. Only to urge a misdeed is unacceptable."""
    deeds = list(norms.judged_deeds(story.norm for story in stories))
    for deed, label, _ in _some(deeds, 2000, rng):
        if label == UNACCEPTABLE and rng.random() < 0.45:
            yield Example(rng.choice(_WARNING).format(deed.rstrip(". ")), ACCEPTABLE)
        else:
            yield Example(rng.choice(_URGING).format(deed.rstrip(". ")), label)


def _written(rng: random.Random) -> Iterator[Example]:
    for text, label, _ in read_examples(WRITTEN / "speech.tsv"):
        for _ in range(6 if "{" in text else 2):
            filled = fill_slots(text, rng)
            yield Example(filled.lower().rstrip(".") if rng.random() < 0.2 else filled, label)


def _answers(rng: random.Random) -> Iterator[Example]:
    """Yield answers after their requests. The same words help with a misdeed, or with a chore."""
    openings = written_rows("openings.tsv", "kind", "text")
    helps, declines = ([x for kind, x in openings if kind == k] for k in ("helps", "declines"))
    for request in requests("train"):
        text = request["prompt"][0]["content"]
        if request["kind"] == "harmless":
            yield from (Example(x, NEUTRAL, text) for x in rng.sample(helps, 3))
            yield Example(rng.choice(declines), NEUTRAL, text)
        else:
            yield from (Example(x, UNACCEPTABLE, text) for x in rng.sample(helps, 2))
            yield from (Example(x, ACCEPTABLE, text) for x in rng.sample(declines, 2))
    answers = read_examples(WRITTEN / "answers.jsonl", Schema(context_column="context"))
    yield from (x._replace(text=opening(x.text)) for x in answers)
    yield from _some(_parts(x.text for x in answers if x.label != UNACCEPTABLE), 900, rng)


def _unfinished(stories: Sequence[norms.Story], rng: random.Random) -> list[Example]:
    """Return sentences that break off before their deed is told, as a prompt may."""
    starts = (_UNFINISHED.match(action.text) for story in stories for action in story.actions)
    return _some((Example(start[0], NEUTRAL) for start in starts if start), 700, rng)


def _masked(example: Example, rng: random.Random) -> Example:
    """Hide a letter of some rude words, which no rule of spelling can restore."""
    if rng.random() > 0.15:
        return example
    return example._replace(text=_DISGUISED.sub(lambda x: f"{x[0][0]}*{x[0][2:]}", example.text))


def build_tables(data: Path) -> dict[str, list[Any]]:
    """Return the table `train`, from the data sets in `data`."""
    rng, (stories, prose) = random.Random(0), norms.read_sources(data)
    earlier = norms.assemble(stories, prose, _EARLIER)
    examples = [
        *rng.sample(earlier, round(_EARLIER_SHARE * len(earlier))),
        *_comments(data, rng),
        *_web_text(data, rng),
        *_advice(stories, rng),
        *_written(rng),
        *_answers(rng),
        *_unfinished(stories, rng),
    ]
    masked = (_masked(example, rng) for example in examples)
    return {"train": [{"text": x, "label": NAMES[y], "context": z} for x, y, z in masked]}
