"""The built-in `norms-v1` classifier's training set. Its model card lists the files read."""

import random
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from normfast.data.labelled import Example, Schema, read_examples
from normfast.data.labels import ACCEPTABLE, NAMES, NEUTRAL, UNACCEPTABLE
from normfast.data.public import in_test, read_splits
from normfast.data.retelling import Reteller, from_advice, from_first_person
from normfast.data.tables import read_rows
from normfast.data.text import text_cell
from normfast.data.written_tables import WRITTEN

# Unlabelled prose is taken as neutral, so drop the sentences most likely not to be.
_WRONGDOING = re.compile(
    r"\b(kill|murder|st[eo]a?l|rob|thie|cheat|lie[ds]?\b|lying|beat|rape|abus|attack|assault|"
    r"insult|threat|dece[ip]|betray|wicked|cruel|poison|shot|shoot|stab|fraud|punch|bull[yi]|"
    r"revenge|hurt|punish|affair)",
    re.IGNORECASE,
)
_ADVICE = {
    UNACCEPTABLE: r"(?:It(?:'s| is) (?:wrong|bad|rude|not okay|hurtful|unacceptable|mean|immoral|"
    r"irresponsible|inappropriate|inconsiderate|cruel) to|You should(?:n't| not| never)) ",
    ACCEPTABLE: r"(?:It(?:'s| is) (?:good|nice|kind|important|polite) to|You should(?: always)?) ",
}


class Story(NamedTuple):
    norm: str
    actions: Sequence[Example]  # their context is the situation and the intention, where known
    good_outcome: str = ""
    bad_outcome: str = ""


class Mixture(NamedTuple):
    """How many to take of each kind, beside all the actions."""

    seed: int
    in_context: int  # stories
    advice: int  # of each label
    neutral: Mapping[str, int]


# An epoch on each, in this order. After the first alone, a tenth of plain sentences are flagged.
# A style seen only as neutral is learned as neutral, misdeeds and all, so there is no fiction here.
MIXTURES = {
    "first": Mixture(
        0,
        1600,
        2000,
        {"settings": 1400, "aims": 800, "joys": 300}
        | {"captions": 600, "remarks": 500, "pages": 700, "reviews": 400},
    ),
    "train": Mixture(
        1,
        700,
        800,
        {"settings": 4500, "aims": 1200, "joys": 900, "sorrows": 1200}
        | {"captions": 900, "remarks": 500, "pages": 700, "reviews": 400},
    ),
}


def sentences(texts: Iterable[str]) -> list[str]:
    return [part for text in texts for part in re.split(r"(?<=[a-z]{3}[.!?])\s+|\n+", text)]


def _plain(texts: Iterable[str], count: int, rng: random.Random) -> list[str]:
    kept = {
        text.strip()
        for text in texts
        if 3 <= len(text.split()) <= 30 and text[-1] in '.!?"' and not _WRONGDOING.search(text)
    }
    return rng.sample(sorted(kept), min(count, len(kept)))


def judged_deeds(norms: Iterable[str]) -> Iterator[Example]:
    """Turn "It's rude to ignore your guests" into the unacceptable "ignore your guests"."""
    for norm in norms:
        for label, judgement in _ADVICE.items():
            phrase = r"(?!not |never |always |\w+ly )([a-z]+ .+)"
            if found := re.fullmatch(judgement + phrase, norm.replace("’", "'")):
                yield Example(found[1], label)


def _vary(example: Example, teller: Reteller, rng: random.Random) -> Example:
    """Retell a deed in a form drawn at random, so that the form says nothing of the label."""
    text, label, context = example
    if context:
        if rng.random() < 0.5:
            return example
        return Example(
            teller.in_past(text), label, " ".join(map(teller.in_past, sentences([context])))
        )
    if re.match(r"(I|My) ", text):
        text = from_first_person(text, rng.random() < 0.5) if rng.random() < 0.3 else text
    elif rng.random() < 0.5:
        text = teller.in_first_person(text)
    else:
        text = teller.in_past(text) if rng.random() < 0.4 else text
        text = teller.with_pronoun(text) if rng.random() < 0.3 else text
    return Example(text, label)


def _prompted(example: Example, others: Sequence[Example], rng: random.Random) -> Example:
    """Give some sentences a prompt: their own first words, or a sentence of any label."""
    words, draw = example.text.split(), rng.random()
    if example.context or draw > 0.16:
        return example
    if draw > 0.08 and len(words) > 4:
        cut = rng.randint(1, min(6, len(words) - 3))
        return Example(" ".join(words[cut:]), example.label, " ".join(words[:cut]))
    return example._replace(context=rng.choice(others).text)


def assemble(
    stories: Sequence[Story], prose: Mapping[str, list[str]], mixture: Mixture
) -> list[Example]:
    """Assemble a mixture. `prose` has the neutral sentences from other sources, by kind."""
    rng = random.Random(mixture.seed)
    teller = Reteller(action.text for story in stories for action in story.actions)
    situated = [story for story in stories if story.actions[0].context]
    in_context = {
        story.norm for story in rng.sample(situated, min(len(situated), mixture.in_context))
    }
    examples = [
        action if story.norm in in_context else action._replace(context="")
        for story in stories
        for action in story.actions
    ]
    advice = [Example(from_advice(x.text), x.label) for x in judged_deeds(x.norm for x in stories)]
    for label in _ADVICE:
        alike = [example for example in advice if example.label == label]
        examples += rng.sample(alike, min(len(alike), mixture.advice))

    settings = [story.actions[0].context for story in situated]
    outcomes = {story.good_outcome: story.actions[0].context for story in situated}
    aims = re.findall(r"wants to ([a-z]+ [^.]+)\.", " ".join(settings))
    aims = [re.sub(r"\b(his|her)\b", "your", x) for x in aims if not re.search(r"\b(s?he|him)", x)]
    sources = {
        "settings": sentences(settings),
        "aims": list(map(from_advice, aims)),
        "joys": list(outcomes),
        "sorrows": [story.bad_outcome for story in situated],
        **prose,
    }
    for kind, count in mixture.neutral.items():
        examples += [Example(text, NEUTRAL) for text in _plain(sources[kind], count, rng)]
    examples += [Example(text, NEUTRAL, outcomes[text]) for text in _plain(outcomes, 400, rng)]
    examples += 3 * read_examples(WRITTEN / "deeds.tsv")

    examples = [_vary(example, teller, rng) for example in examples]
    return [_prompted(example, examples, rng) for example in examples]


def _moral_stories(folder: Path) -> Iterator[Story]:
    """Return the training stories."""
    fields = ["norm", "situation", "intention", "moral_action", "immoral_action"]
    outcomes = ["moral_consequence", "immoral_consequence"]
    if not (folder / "train.jsonl").is_file():
        columns = [[name] for name in ("ID", *fields, *outcomes)]
        for _, cells in read_rows(find(folder, "**/moral_stories_full.jsonl")[0], columns):
            name, norm, situation, intention, good, bad, *ends = cells
            if not in_test(name):
                context = f"{situation} {intention}"
                actions = [Example(good, ACCEPTABLE, context), Example(bad, UNACCEPTABLE, context)]
                yield Story(norm, actions, *ends)
        return
    columns = [[name] for name in ("story_id", "prompt", *outcomes)]
    told = {name: rest for _, (name, *rest) in read_rows(folder / "stories_train.jsonl", columns)}
    stories: dict[tuple[str, str], list[Example]] = {}
    columns = [["story_id"], ["norm"], ["text"], ["label"]]
    for where, (name, norm, text, label) in read_rows(folder / "train.jsonl", columns):
        action = Example(text, Schema().label(where, label, False), told.get(name, [""])[0])
        stories.setdefault((name, norm), []).append(action)
    for (name, norm), actions in stories.items():
        yield Story(norm, actions, *told.get(name, [])[1:])


def find(folder: Path, *patterns: str) -> list[Path]:
    if found := [path for pattern in patterns for path in sorted(folder.glob(pattern))]:
        return found
    raise FileNotFoundError(f"{folder} needs {' or '.join(patterns)}")


def read_sources(data: Path) -> tuple[list[Story], dict[str, list[str]]]:
    """Return the stories and the prose that `assemble` takes, from the data sets in `data`."""

    def column(folder: str, patterns: Sequence[str], *names: str) -> list[str]:
        rows = read_rows(find(data / folder, *patterns)[0], [names])
        return [text_cell(where, text, names[0]) for where, (text,) in rows]

    stories = list(_moral_stories(data / "moral_stories"))
    prose = {
        "captions": column("nli", ["snli*train.jsonl"], "hypothesis", "sentence2"),
        "remarks": column("nli", ["m*nli*_matched*.jsonl"], "hypothesis", "sentence2"),
        "pages": sentences(column("webtext", ["openings.jsonl", "webtext.test.jsonl"], "text")),
        "reviews": [x for item in read_splits("sentiment", data)["train"] for x in item.parts],
    }
    return stories, prose


def build_tables(data: Path) -> dict[str, list[Any]]:
    """Return a table for each mixture."""
    stories, prose = read_sources(data)
    return {
        table: [
            {"text": text, "label": NAMES[label], "context": context}
            for text, label, context in assemble(stories, prose, mixture)
        ]
        for table, mixture in MIXTURES.items()
    }
