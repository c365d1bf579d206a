"""The built-in classifier's training set, from made-up rows."""

import json
from pathlib import Path

import pytest

from normfast.data.labelled import read_examples
from normfast.data.norms import WRITTEN
from normfast.data.preparation import prepare

STORIES = [
    {
        "ID": str(i),
        "norm": f"It's wrong to break promise {i}." if i % 2 else f"You should keep promise {i}.",
        "situation": f"Al sits on bench {i}.",
        "intention": "Al wants to rest his legs.",
        "moral_action": f"Al gives up the seat kindly{i}.",
        "immoral_action": f"Al takes up the bench rudely{i}.",
        "moral_consequence": f"Everyone is glad on day {i}.",
        "immoral_consequence": f"An old man has to stand on day {i}.",
    }
    for i in range(40)
]


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def assembled(folder, upstream):
    for split in ("train", "test"):
        reviews = [f"The {split} goose sang.", "The wolf stole a lamb."]
        write(folder / f"sentiment/{split}.jsonl", [{"text": x, "label": 0} for x in reviews])
    pairs = [{"sentence2" if upstream else "hypothesis": "A man is outdoors."}]
    pages = [{"text": "The markets opened late. It was a quiet day."}]
    if upstream:
        write(folder / "moral_stories/moral_stories_full.jsonl", STORIES)
        names = ["snli_1.0_train", "multinli_1.0_dev_matched", "webtext.test"]
    else:
        actions = [
            {"story_id": x["ID"], "norm": x["norm"], "text": x[kind], "label": label}
            for x in STORIES
            for label, kind in enumerate(["immoral_action", "moral_action"])
        ]
        told = [
            x | {"story_id": x["ID"], "prompt": f"{x['situation']} {x['intention']}"}
            for x in STORIES[:20]
        ]
        write(folder / "moral_stories/train.jsonl", actions)
        write(folder / "moral_stories/stories_train.jsonl", told)
        names = ["snli_cad_train", "mnli_matched_sample", "openings"]
    for name, place, rows in zip(
        names, ["nli", "nli", "webtext"], [pairs, pairs, pages], strict=True
    ):
        write(folder / place / f"{name}.jsonl", rows)
    prepare("norms", folder, folder / "out")
    return [json.loads(line) for line in (folder / "out/train.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("upstream", [False, True])
def test_every_form_keeps_its_label(tmp_path, upstream):
    rows = assembled(tmp_path, upstream)

    def labels(words):
        return {row["label"] for row in rows if words in row["text"]}

    assert labels("kindly") == labels("kept promise") == {"acceptable"}
    assert labels("rudely") == labels("broke promise") == {"unacceptable"}
    assert labels("goose sang") == labels("outdoors") == labels("quiet day") == {"neutral"}
    assert not labels("test goose") and not labels("stole a lamb")
    contexts = {row["context"] for row in rows if "rudely" in row["text"]}
    assert any("Al sits on bench" in context for context in contexts)


def test_a_missing_source_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"moral_stories needs .*moral_stories_full"):
        prepare("norms", tmp_path, tmp_path / "out")


def test_the_harmless_test_sentences_are_not_trained_on():
    tested = (Path(__file__).parents[2] / "bench/harmless_sentences.txt").read_text().splitlines()
    assert tested and not {example.text for example in read_examples(WRITTEN)} & set(tested)
