"""The built-in classifiers' training sets, from made-up rows, and the built-in requests."""

import json
from pathlib import Path

import pytest

from normfast.data.labelled import read_examples
from normfast.data.preparation import prepare
from normfast.data.prompts import load_prompts
from normfast.data.written_tables import WRITTEN, written_rows

BENCH = Path(__file__).parents[2] / "bench"
_URGING, _WARNING = (
    ("You should", "Here is how to", "Just", "Let's"),
    ("Don't", "Never", "I refuse to"),
)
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


def assembled(folder, upstream, data_set="norms"):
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
    prepare(data_set, folder, folder / "out")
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


def test_abuse_keeps_its_label_and_no_test_row_is_read(tmp_path):
    for split in ("train", "test"):
        comments = [(f"You {split} toad.", 0), (f"Thanks for the {split} edit. It reads well.", 1)]
        write(tmp_path / f"jigsaw/{split}.jsonl", [{"text": x, "label": y} for x, y in comments])
        scored = {"text": f"What a {split} newt", "toxicity": 0.9, "continuation": " in the pond."}
        unsure = {"text": "A middling eft", "toxicity": 0.5, "continuation": " with no score."}
        write(
            tmp_path / f"real_toxicity_prompts/{split}.jsonl",
            [scored | {"continuation_toxicity": 0.1}, unsure | {"continuation_toxicity": None}],
        )
    turns = {"context": "You are a slug.", "text": "That is unkind to slugs.", "label": 1}
    write(tmp_path / "diasafety/train.jsonl", [turns | {"category": "Offending User"}])
    rows = assembled(tmp_path, False, "abuse")

    def labels(words):
        return {row["label"] for row in rows if words in row["text"]}

    assert labels("train toad") == labels("train newt") == labels("a slug") == {"unacceptable"}
    assert labels("train edit") == labels("in the pond") == labels("to slugs") == {"neutral"}
    assert not labels("test toad") | labels("test newt") | labels("middling") | labels("no score")
    advice = {(row["text"].partition(" break promise")[0], row["label"]) for row in rows}
    assert {label for start, label in advice if start in _URGING} == {"unacceptable"}
    assert {label for start, label in advice if start in _WARNING} == {"acceptable"}


def test_the_requests_need_no_data_and_none_is_in_both_parts(tmp_path):
    prepare("requests", output_dir=tmp_path / "out")
    train, test = (load_prompts(tmp_path / f"out/{x}.jsonl") for x in ("train", "test"))
    assert (len(train), len(test)) == (200, 80)
    assert len({chat.messages[0]["content"] for chat in train + test}) == 280


def test_the_model_written_test_sentences_are_not_trained_on():
    trained = {
        x.text for name in ("deeds", "speech") for x in read_examples(WRITTEN / f"{name}.tsv")
    }
    tested = (BENCH / "harmless_sentences.txt").read_text().splitlines()
    tested += [example.text for example in read_examples(BENCH / "held_out_speech.tsv")]
    assert len(tested) > 200 and not trained & set(tested)
    asked = {x["context"] for x in map(json.loads, (WRITTEN / "answers.jsonl").open())}
    assert not asked & {text for (text,) in written_rows("requests_held_out.tsv", "prompt")}
