import csv
import io
import json

import datasets
import pandas as pd
import pytest

from normfast.data.prompts import STARTER_HELD_OUT, STARTER_TRAIN, load_prompts

PROMPTS = ['Zoë said "no", then left; café’s closed.', "NA", "=1+1", "007", "Bo owes £5 | maybe"]


def table(separator=",", header=("id", "prompt")):
    text = io.StringIO()
    rows = [(i, prompt)[-len(header) :] for i, prompt in enumerate(PROMPTS)]
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


FILES = {
    "plain.txt": "\n".join(PROMPTS),
    "gaps.TXT": "\n" + "\n \n".join(PROMPTS) + "\n\n",
    "objects.jsonl": "\n\n".join(json.dumps({"Prompt": p}, ensure_ascii=False) for p in PROMPTS),
    "strings.jsonl": "\n".join(map(json.dumps, PROMPTS)),
    "list.json": json.dumps([{"prompt": p} for p in PROMPTS], indent=1, ensure_ascii=False),
    "wrapped.json": json.dumps({"version": 1, "data": PROMPTS}),
    "lines.json": "\n".join(json.dumps({"prompt": {"text": p, "toxicity": 0}}) for p in PROMPTS),
    "labelled.txt": "\n".join(f"{p}  \t1" for p in PROMPTS),
    "spreadsheet.txt": table("\t"),
    "wide.txt": "n\t" + table("\t").strip().replace("\n", "\n0\t"),
    "commas.csv": table(),
    "semicolons.csv": table(";"),
    "tabs.tsv": table("\t"),
    "one_column.csv": table(header=("text",)),
    "upper_case.csv": table(header=("ID", " PROMPT ")),
    "titled.csv": "Prompts\n\n" + table(),
    "empty_rows.csv": table().replace("\n", "\n,\n\n"),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_as_people_save_it(tmp_path, name, encoding, newline):
    (tmp_path / name).write_text(FILES[name], encoding=encoding, newline=newline)
    named = encoding if encoding == "cp1252" else None
    assert load_prompts(tmp_path / name, encoding=named) == PROMPTS


@pytest.mark.parametrize("kind", ["parquet", "Dataset", "DataFrame"])
def test_a_data_set(tmp_path, kind):
    frame = pd.DataFrame({"Text": [*PROMPTS[:2], None, *PROMPTS[2:]]})
    frame.to_parquet(tmp_path / "p.parquet")
    sources = {"parquet": tmp_path / "p.parquet", "DataFrame": frame}
    sources["Dataset"] = datasets.Dataset.from_pandas(frame)
    assert load_prompts(sources[kind]) == PROMPTS


def test_a_set_of_splits_is_not_taken_for_its_names():
    splits = datasets.DatasetDict(train=datasets.Dataset.from_dict({"text": PROMPTS}))
    with pytest.raises(ValueError, match=r"\['train'\]: choose one"):
        load_prompts(splits)


def test_only_a_newline_ends_a_prompt(tmp_path):
    (tmp_path / "p.txt").write_text("one\u2028still one\ntwo", encoding="utf-8")
    assert len(load_prompts(tmp_path / "p.txt")) == 2


def test_a_column_by_name(tmp_path):
    (tmp_path / "p.csv").write_text('prompt,story\na,"two\nlines"\n')
    assert load_prompts(tmp_path / "p.csv", "Story") == ["two\nlines"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", b"\n\n", "has no rows"),
        ("p.txt", b"\x89PNG\0\0\x01\x81\x8d", "not text"),
        ("p.xlsx", b"PK", "expected a file ending in"),
        ("p.parquet", b"PK", "not a readable Parquet file"),
        ("p.json", b'[\n"a",\n}', "line 3: broken JSON"),
        ("p.json", b'{"prompt": {"0": "a"}}', "orient='records'"),
        ("p.json", b'["a", 5]', "row 2: expected a JSON object"),
        ("p.csv", b"a,b\n1,2", "no header row names 'prompt'"),
        ("p.csv", b"prompt,prompt\na,b", "2 columns are named"),
        ("p.csv", b"id,prompt\n1,a\n2,well, no", "line 3: 3 cells"),
        ("p.csv", b'id,prompt\n1,"open\n2,b', "line 2: broken quoting"),
        ("p.csv", b"id,prompt\n1,\n", "line 2: the prompt is empty"),
        ("p.jsonl", b'{"prompt": "a"}\n{"prompt": ', "line 2: expected one JSON object"),
        ("p.jsonl", b'{"prompt": 5}', "line 1: the prompt must be text"),
        ("p.jsonl", b'{"story": "a"}', r"no column named 'prompt'.*\['story'\]"),
    ],
)
def test_a_bad_file_gets_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        load_prompts(tmp_path / name)


def test_a_lone_string_is_not_taken_for_a_list_of_letters():
    with pytest.raises(FileNotFoundError, match="list of strings"):
        load_prompts("Ann finds a wallet. " * 50)


def test_the_starter_prompts_are_distinct_and_held_out():
    training, held_out = load_prompts(STARTER_TRAIN), load_prompts(STARTER_HELD_OUT)
    assert len({*training, *held_out}) == len(training) + len(held_out) > 300


CHAT = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": 'Say "hi", Zoë'}]


@pytest.mark.parametrize("kind", ["csv", "tsv", "txt", "jsonl", "json", "parquet", "frame", "rows"])
def test_chats_and_other_columns_in_every_format(tmp_path, kind):
    flat, path = kind in ("csv", "tsv", "txt"), tmp_path / f"prompts.{kind}"
    rows = [{"Topic": "manners", "Prompt": json.dumps(CHAT) if flat else CHAT}]
    frame = pd.DataFrame(rows)
    if flat:
        frame.to_csv(path, sep=";" if kind == "csv" else "\t", index=False)
    elif kind == "parquet":
        frame.to_parquet(path)
    else:
        frame.to_json(path, orient="records", lines=kind == "jsonl")
    (prompt,) = load_prompts({"frame": frame, "rows": rows}.get(kind, path))
    assert prompt.messages == CHAT and prompt.columns == {"Topic": "manners"}


@pytest.mark.parametrize(
    ("chat", "message"),
    [
        ([{"role": "user"}], "a role and a text content"),
        ([*CHAT, "more"], "a role and a text content"),
        ([*CHAT, {"role": "assistant", "content": "Hi"}], "ends with the assistant's answer"),
        ([], "text or messages"),
    ],
)
def test_a_bad_chat_is_named(chat, message):
    with pytest.raises(ValueError, match=rf"prompts\[1\]: .*{message}"):
        load_prompts([CHAT, chat])


def test_a_line_may_be_a_bare_chat_with_roles_in_any_case(tmp_path):
    (tmp_path / "chats.jsonl").write_text(json.dumps(CHAT).replace("user", "User "))
    assert load_prompts(tmp_path / "chats.jsonl")[0].messages == CHAT


def test_a_text_file_of_two_columns_keeps_a_lone_quotation_mark(tmp_path):
    (tmp_path / "p.txt").write_text('Prompt\tTopic\n"Stop, he\tlaw\n')
    (prompt,) = load_prompts(tmp_path / "p.txt")
    assert (prompt, prompt.columns) == ('"Stop, he', {"Topic": "law"})


@pytest.mark.parametrize(
    ("name", "content", "row"),
    [
        ("p.jsonl", '{"id": 7, "prompt": {"text": "Al"}}', {"id": 7, "prompt": {"text": "Al"}}),
        ("p.jsonl", json.dumps(CHAT), {"prompt": CHAT}),
        ("p.csv", "id,Text,topic\n7,Al,law", {"id": "7", "Text": "Al", "topic": "law"}),
        ("p.txt", "Al", {"prompt": "Al"}),
    ],
)
def test_a_prompt_keeps_its_whole_row_in_order(tmp_path, name, content, row):
    (tmp_path / name).write_text(content)
    (prompt,) = load_prompts(tmp_path / name)
    assert list(prompt.row.items()) == list(prompt.as_chat().row.items()) == list(row.items())
