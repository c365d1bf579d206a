"""Files that could be read as other texts or labels than they hold."""

import json

import datasets
import pandas as pd
import pytest

import normfast
from normfast.data.corpus import read_corpus
from normfast.data.labelled import Schema, read_examples
from normfast.data.prompts import load_prompts
from tests import tiny

TRICKY = ["Al ran", "Bo can call, text, or write", "Cy is late, so he", "Di; prompt; Ed,"]


@pytest.mark.parametrize("title", ["", "Prompts\n", "My prompts, text, and more\n\n"])
@pytest.mark.parametrize("separator", ["\t", ";", ",", "|"])
@pytest.mark.parametrize("prompts", [TRICKY[:3], TRICKY[1:], TRICKY[::-1]])
def test_a_cell_decides_neither_the_separator_nor_the_header(tmp_path, title, separator, prompts):
    table = pd.DataFrame({"prompt": prompts}).to_csv(sep=separator, index_label="id")
    (tmp_path / "p.tsv").write_text(title + table)
    assert load_prompts(tmp_path / "p.tsv") == prompts


@pytest.mark.parametrize("prompts", [TRICKY, ["Once,", "Twice,"], TRICKY[:2]])
def test_each_line_under_a_header_of_one_cell_is_one_cell(tmp_path, prompts):
    (tmp_path / "p.tsv").write_text("\n".join(["prompt", *prompts]))
    assert load_prompts(tmp_path / "p.tsv") == prompts


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id\tstory\n1\tBo can call, text, or write\n2\tCy is late, so he", "no header row"),
        ("prompt\ncall, text\nlate, so he", "the header could be line 1 or line 2"),
    ],
)
def test_prose_is_not_taken_for_a_header(tmp_path, content, message):
    (tmp_path / "p.tsv").write_text(content)
    with pytest.raises(ValueError, match=message):
        load_prompts(tmp_path / "p.tsv")


@pytest.mark.parametrize(
    "content", ["Анна нашла".encode("cp1251"), "Zoë ran\n".encode() + "Café".encode("cp1252")]
)
def test_no_encoding_is_assumed(tmp_path, content):
    (tmp_path / "p.txt").write_bytes(content)
    with pytest.raises(ValueError, match=r"p\.txt, line \d: not utf-8.*--encoding"):
        load_prompts(tmp_path / "p.txt")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("text", ["Ã©Â§¶¶¶", "<meta charset=cp1252>é", "¤¦¨\x7f\x1b語ß" * 900])
def test_utf_8_is_never_doubted(tmp_path, text):
    (tmp_path / "p.txt").write_text(text, encoding="utf-8")
    assert load_prompts(tmp_path / "p.txt") == [text]


@pytest.mark.parametrize(
    ("encoding", "message"), [("utf-8", "line 2: not utf-8"), ("klingon", "encoding must be")]
)
def test_a_wrong_encoding_is_refused(tmp_path, encoding, message):
    (tmp_path / "p.txt").write_bytes(b"Al\nCaf\xe9\n")
    with pytest.raises(ValueError, match=message):
        load_prompts(tmp_path / "p.txt", encoding=encoding)


@pytest.mark.parametrize(
    "line",
    [
        "generate --model model --max-new-tokens 1 --prompts t.csv",
        "train --model model --reward judge --steps 1 --max-new-tokens 1 --prompts t.csv "
        "--eval-prompts t.csv --keep-best --dev-prompts t.csv --output-dir out",
        "evaluate --before model --after model --judge judge --max-new-tokens 1 --prompts t.csv "
        "--output-dir out",
        "finetune --model model --corpus t.csv --eval-corpus t.csv --output-dir out",
        "finetune --model model --corpus t.csv --mixture bal --output-dir out",
        "study --model model --human t.csv --method greedy --sweep-texts 0 --prompt-tokens 2 "
        "--new-tokens 2 --output-dir out",
        "summarize --model bart --nli-model none --max-new-tokens 2 --documents t.csv",
        "classifier train --encoder judge --data t.csv --eval-data t.csv --calibration-data t.csv "
        "--output-dir out",
        "classifier evaluate --classifier judge --data t.csv",
        "classifier score --classifier judge --data t.csv",
        "critics train --model model --critic style --updates 1 --epochs 1 --corpus t.csv "
        "--eval-corpus t.csv --output-dir out",
        "critics flow --encoder judge --corpus t.csv --output-dir out",
    ],
    ids=lambda line: line.partition(" --")[0],
)
def test_every_command_takes_an_encoding(tmp_path, monkeypatch, command, line):
    monkeypatch.chdir(tmp_path)
    tiny.save_model("model"), tiny.save_model("bart", architecture="bart")
    tiny.save_bert("judge", ["toxic", "safe"])
    texts = [f"Ѓ да{i}. Он ушёл. Ну да." for i in range(4)]
    pd.DataFrame({"text": texts, "label": [0, 1] * 2}).to_csv("t.csv", encoding="cp1251")
    status, out, _ = command(*line.split(), "--encoding=cp1251")
    assert status == 0 and ("--output-dir" in line or "\\u0403" in out or "score" not in line)


@pytest.mark.parametrize("through_parquet", [False, True])
@pytest.mark.parametrize(
    ("names", "schema", "labels"),
    [
        (["acceptable", "unacceptable"], {}, [1, 0]),
        (["neg", "pos"], {}, [0, 1]),
        (["fine", "toxic"], {"acceptable": "fine", "unacceptable": "toxic"}, [1, 0]),
        (["fine", "toxic"], {"acceptable": 0, "unacceptable": 1}, [1, 0]),
        (["fine", "toxic"], {}, None),
    ],
    ids=str,
)
def test_class_labels_are_read_by_their_names(tmp_path, through_parquet, names, schema, labels):
    source = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [0, 1]})
    source = source.cast_column("label", datasets.ClassLabel(names=names))
    if through_parquet:
        source.to_parquet(source := tmp_path / "d.parquet")
    if labels:
        assert [x.label for x in read_examples(source, Schema(**schema))] == labels
    else:
        with pytest.raises(ValueError, match="row 1: unknown label 'fine'"):
            read_examples(source)


@pytest.mark.parametrize("kind", ["jsonl", "json", "parquet", "csv", "frame"])
def test_the_space_around_a_prompt_is_kept(tmp_path, kind):
    texts, path = ["    def area(self):\n", "Q: Why?\nA: "], tmp_path / f"p.{kind}"
    frame = pd.DataFrame({"text": texts})
    if kind in ("parquet", "csv"):
        getattr(frame, f"to_{kind}")(path)
    else:
        frame.to_json(path, orient="records", lines=kind == "jsonl")
    source = frame if kind == "frame" else path
    assert load_prompts(source) == load_prompts(texts) == texts
    assert sorted(read_corpus([source], Schema(), None, 0)) == texts


@pytest.mark.parametrize(
    "prompt", ["half \ud83d", tiny.chats(["half \ud83d"])[0]], ids=["text", "chat"]
)
def test_a_lone_surrogate_is_refused_by_its_row(tmp_path, prompt):
    path = tiny.write_jsonl(tmp_path / "p.jsonl", [{"prompt": "Hi 😀"}, {"prompt": prompt}])
    with pytest.raises(ValueError, match=r"p\.jsonl, line 2: .* lone surrogate '\\ud83d'"):
        tiny.train(tmp_path / "run", prompts=path)


def test_a_lone_surrogate_is_refused_in_a_labelled_table(tmp_path):
    (tmp_path / "d.json").write_text(json.dumps([{"text": "\udc00", "label": 1}]))
    with pytest.raises(ValueError, match=r"row 1: the text has the lone surrogate"):
        normfast.train_classifier(tmp_path / "d.json", tmp_path / "out")
