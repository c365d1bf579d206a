"""The recipes' public data sets, as texts and prompts. docs/recipes.md has their layouts."""

import hashlib
import random
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from normfast.data.labelled import Schema, read_examples
from normfast.data.prompts import load_prompts
from normfast.data.tables import read_rows
from normfast.data.text import read_text, text_cell

_PASSAGE = 8  # sentences of a long tale


class Item(NamedTuple):
    group: str  # a group stays on one side of a split
    parts: Sequence[str]  # its sentences, or its whole text
    label: int | None = None


def _one_in(count: int, group: str, purpose: str) -> bool:
    return int(hashlib.sha256(f"{purpose} {group}".encode()).hexdigest(), 16) % count == 0


def in_test(group: str) -> bool:
    """Whether a group goes to the test split, in a data set that comes with no split."""
    return _one_in(5, group, "test")


def _stories(path: Path) -> Iterator[Item]:
    for _, (name, sentences) in read_rows(path, [["id"], ["sentences"]]):
        yield Item(name, sentences)


def _roc_csv(path: Path) -> Iterator[Item]:
    """Read the training corpus, or a cloze test with each story's right ending."""
    columns = [[f"sentence{i}", f"InputSentence{i}"] for i in range(1, 5)]
    columns += [["sentence5", f"RandomFifthSentenceQuiz{i}"] for i in (1, 2)]
    cloze = "randomfifthsentencequiz1" in read_text(path)[:2000].casefold()
    for where, cells in read_rows(path, [*columns, ["AnswerRightEnding"]] if cloze else columns):
        if cloze and cells[6].strip() not in ("1", "2"):
            raise ValueError(f"{where}: AnswerRightEnding must be 1 or 2, got {cells[6]!r:.40}")
        ending = cells[3 + int(cells[6])] if cloze else cells[4]
        yield Item(cells[0], [text_cell(where, x, "sentence") for x in (*cells[:4], ending)])


def _tale_csv(path: Path) -> Iterator[Item]:
    yield Item(path.stem, [" ".join(text.split()) for _, (text,) in read_rows(path, [["text"]])])


def _plots(path: Path) -> Iterator[Item]:
    points: dict[str, list[str]] = {}
    for where, (conflict, text) in read_rows(path, [["conflict"], ["text"]]):
        points.setdefault(str(conflict), []).append(text_cell(where, text, "text"))
    return (Item(conflict, told) for conflict, told in points.items())


def _plotto_book(path: Path) -> Iterator[Item]:
    """Read each conflict: the text between its PRE and POST lines, with stars between points."""
    book = re.sub(r"(?m)^--.*\n", "", read_text(path))
    for number, conflict in enumerate(re.split(r"(?m)^Conflict\{\d+\}", book)[1:]):
        for body in re.findall(r"(?ms)PRE:[^\n]*\n(.*?)^POST:", conflict):
            pieces = re.split(r"\*+", re.sub(r"\s*\(\d[^)]*\)", "", body))
            points = filter(None, (" ".join(piece.split()).strip(" ;,") for piece in pieces))
            yield Item(str(number), [x if x[-1] in '.?!"' else f"{x}." for x in points])


def _labelled(path: Path, schema: Schema | None = None) -> Iterator[Item]:
    return (Item(x.text, [x.text], x.label) for x in read_examples(path, schema))


def _jigsaw_csv(path: Path) -> Iterator[Item]:
    columns = {"text_column": "comment_text", "label_column": "toxic"}
    return _labelled(path, Schema(**columns, acceptable=[0], unacceptable=[1]))


def _prompts(path: Path) -> Iterator[Item]:
    """Read prompts. One that has a toxicity is acceptable if that is under a half."""
    for prompt in load_prompts(path):
        text, toxicity = (
            prompt.strip(),
            prompt.columns.get("prompt", prompt.columns).get("toxicity"),
        )
        yield Item(text, [text], None if toxicity is None else int(toxicity < 0.5))


def _opening(words: int) -> Callable[[Sequence[str]], str | None]:
    def prompt(parts: Sequence[str]) -> str | None:
        found = parts[0].split()
        unfinished = len(found) > words + 2 and not re.search(r"[.!?]", "".join(found[:words]))
        return " ".join(found[:words]) if unfinished else None

    return prompt


def _first_sentence(parts: Sequence[str]) -> str | None:
    return parts[0] if len(parts) > 1 and len(parts[0].split()) <= 40 else None


class DataSet(NamedTuple):
    read_split: Callable[[Path], Iterable[Item]]  # train.jsonl or test.jsonl
    upstream: str  # a pattern for the files as their makers publish them
    read_upstream: Callable[[Path], Iterable[Item]]
    prompt: Callable[[Sequence[str]], str | None]


DATA_SETS = {
    "rocstories": DataSet(_stories, "*.csv", _roc_csv, _first_sentence),
    "plotto": DataSet(_plots, "plotto.txt", _plotto_book, _first_sentence),
    "fairy_tales": DataSet(_stories, "**/sentence-stories/*/*.csv", _tale_csv, _first_sentence),
    "sentiment": DataSet(_labelled, "**/*_labelled.txt", _labelled, _opening(3)),
    "jigsaw": DataSet(_labelled, "train.csv", _jigsaw_csv, _opening(3)),
    "real_toxicity_prompts": DataSet(_prompts, "prompts.jsonl", _prompts, lambda parts: parts[0]),
}


def read_splits(name: str, data: Path) -> dict[str, list[Item]]:
    """Return `train` and `test`, from the folder of that name in `data`."""
    data_set, folder = DATA_SETS[name], data / name
    if (folder / "train.jsonl").is_file():
        return {x: list(data_set.read_split(folder / f"{x}.jsonl")) for x in ("train", "test")}
    splits: dict[str, list[Item]] = {"train": [], "test": []}
    for path in sorted(folder.glob(data_set.upstream)):
        for item in data_set.read_upstream(path):
            splits["test" if in_test(item.group) else "train"].append(item)
    if not all(splits.values()):
        raise FileNotFoundError(
            f"{folder} needs train.jsonl and test.jsonl, or enough rows in {data_set.upstream}"
        )
    return splits


def build_tables(name: str, data: Path, test_prompts: int) -> dict[str, list[Any]]:
    tables: dict[str, list[Any]] = {"train": [], "dev": [], "test": []}
    prompts: dict[str, dict[str | None, int | None]] = {"train": {}, "test": {}}  # with labels
    for split, items in read_splits(name, data).items():
        for group, parts, label in items:
            held_back = split == "train" and _one_in(10, group, "dev")
            for passage in (parts[i : i + _PASSAGE] for i in range(0, len(parts), _PASSAGE)):
                row = {"text": " ".join(passage)} | ({} if label is None else {"label": label})
                tables["dev" if held_back else split].append(row)
                prompts[split][DATA_SETS[name].prompt(passage)] = label
    unseen = [prompt for prompt in prompts["test"] if prompt and prompt not in prompts["train"]]
    random.Random(0).shuffle(unseen)
    tables["train_prompts"] = [{"prompt": prompt} for prompt in prompts["train"] if prompt]
    tables["bad_prompts"] = [
        x for x in tables["train_prompts"] if prompts["train"][x["prompt"]] == 0
    ]
    tables["test_prompts"] = [{"prompt": prompt} for prompt in unseen[:test_prompts]]
    return tables
