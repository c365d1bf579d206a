"""Files as people save, paste and join them: the clean file's result, or an error with the line."""

import gzip
import json

import pytest

from normfast.data.corpus import read_texts
from normfast.data.labelled import Schema, read_examples
from normfast.data.prompts import load_prompts

TEXTS = ["Zoë ran, and fell.", "Bo sat."]
ROWS = [{"text": text, "label": label} for label, text in enumerate(TEXTS)]
CLEAN = {
    "csv": 'text,label\n"Zoë ran, and fell.",0\nBo sat.,1\n',
    "txt": "Zoë ran, and fell.\t0\nBo sat.\t1\n",
    "jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS),
    "json": json.dumps(ROWS, indent=1, ensure_ascii=False) + "\n",
}
READERS = {
    "prompts": load_prompts,
    "corpus": lambda path: read_texts(path, Schema()),
    "labelled": lambda path: [example.text for example in read_examples(path)],
}
CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.fixture(params=READERS)
def read(request):
    return READERS[request.param]


@pytest.mark.parametrize("kind", CLEAN)
def test_a_gzipped_file_is_read(save, read, kind):
    assert read(save(f"t.{kind}.GZ", gzip.compress(CLEAN[kind].encode()))) == TEXTS


@pytest.mark.parametrize("content", [b"{}", gzip.compress(CLEAN["jsonl"].encode())[:-12]], ids=len)
def test_a_broken_gzip_file_is_named(save, content):
    with pytest.raises(ValueError, match=r"t\.jsonl\.gz is not a whole gzip file"):
        load_prompts(save("t.jsonl.gz", content))


@pytest.mark.parametrize(
    "content",
    [json.dumps(ROWS), CLEAN["json"], "\n".join(json.dumps(row, indent=2) for row in ROWS)],
    ids=["array", "indented array", "indented objects"],
)
def test_a_jsonl_file_may_hold_any_json_rows(save, read, content):
    assert read(save("t.jsonl", content)) == TEXTS


@pytest.mark.parametrize("tags", [["sport", "easy"], [], [{"name": "sport"}], "sport"], ids=str)
def test_a_json_file_of_one_object_is_one_row(save, read, tags):
    path = save("t.json", json.dumps({"text": "Ann ran.", "label": 1, "tags": tags}))
    assert read(path) == ["Ann ran."]


@pytest.mark.parametrize("whole", [CHAT, {"messages": CHAT, "tags": ["a"]}, {"prompts": [CHAT]}])
def test_a_json_file_may_be_one_chat(save, whole):
    assert [x.messages for x in load_prompts(save("p.json", json.dumps(whole)))] == [CHAT]


@pytest.mark.parametrize(
    "whole",
    [
        {"name": "Mine", "prompts": TEXTS},
        {"text": "About these", "prompts": TEXTS},
        {"name": "Mine", "data": TEXTS},
        {"name": "Mine", "stories": ROWS},
        {"stories": TEXTS},
    ],
    ids=lambda whole: " ".join(whole),
)
def test_an_objects_only_list_holds_its_rows(save, whole):
    assert load_prompts(save("p.json", json.dumps(whole))) == TEXTS


@pytest.mark.parametrize(
    ("whole", "message"),
    [
        ({"story": "Ann ran.", "tags": ["sport"]}, "under 'story' or in the list under 'tags'"),
        ({"prompt": "Ann ran.", "answers": ROWS}, "one row, or hold its rows under 'answers'"),
        ({"prompt": TEXTS, "topic": ["a", "b"]}, "orient='records'"),
    ],
)
def test_an_object_that_could_be_read_two_ways_is_refused(save, whole, message):
    with pytest.raises(ValueError, match=message):
        load_prompts(save("p.json", json.dumps(whole)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('"a"\n{"prompt": "b"\n{"prompt": "c"}', "line 2: expected one JSON object a line"),
        ('"He said "" so"', "line 1: expected one JSON object a line"),
        ('["a", "b"]\n["c", "d"]', "line 1: expected a JSON object, got a list"),
        ("\n" + "[" * 100_000, "line 2: the JSON is nested too deeply"),
    ],
    ids=["cut", "quotes", "lists", "deep"],
)
def test_a_bad_json_line_is_named(save, content, message):
    with pytest.raises(ValueError, match=message):
        load_prompts(save("p.jsonl", content))


@pytest.mark.parametrize("kind", CLEAN)
def test_a_code_fence_around_a_file_is_no_part_of_it(save, read, kind):
    assert read(save(f"t.{kind}", f"```{kind}\n{CLEAN[kind]}```\n")) == TEXTS


def test_a_code_fence_around_one_column_is_not_a_prompt(save):
    assert load_prompts(save("p.csv", "```csv\nprompt\nAl\nBo\n```")) == ["Al", "Bo"]


def test_a_fenced_table_among_prose_is_refused_at_its_end(save, read):
    with pytest.raises(ValueError, match="line 6: a code fence"):
        read(save("t.csv", f"Here you are:\n```\n{CLEAN['csv']}```\nEnjoy!"))


@pytest.mark.parametrize(("name", "top"), [("p.txt", "Sure:\n```text"), ("p.csv", "prompt\nBo")])
def test_a_stray_code_fence_is_not_a_prompt(save, name, top):
    with pytest.raises(ValueError, match="line 4: a code fence"):
        load_prompts(save(name, f"{top}\nAl\n```\n"))


def test_code_fences_inside_texts_are_kept(save):
    lines = ["```sh", "ls", "```", "Then:", "```", "pwd", "```"]
    assert read_texts(save("t.txt", "\n".join(lines)), Schema()) == lines
    assert load_prompts(save("p.csv", 'prompt\n"Fix:\n```\nls\n```"')) == ["Fix:\n```\nls\n```"]
    assert load_prompts(save("p.jsonl", '"```"')) == ["```"]


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_cut_character_is_refused_by_its_line(save, read, mark, newline):
    content = (mark + CLEAN["csv"] + "Café,1").replace("\n", newline).encode()
    with pytest.raises(ValueError, match=r"t\.csv, line 4: not utf-8.*--encoding"):
        read(save("t.csv", content.replace("é".encode(), b"\xc3")))


def test_a_cut_utf_16_file_is_refused_by_its_line(save):
    with pytest.raises(ValueError, match="line 3: not utf-16"):
        load_prompts(save("p.txt", "上\nBo\nCy".encode("utf-16")[:-1]))  # its bytes hold a 0x0A


@pytest.mark.parametrize("kind", CLEAN)
@pytest.mark.parametrize("last_newline", [True, False])
def test_files_with_byte_order_marks_may_be_joined(save, read, kind, last_newline):
    content = CLEAN[kind] if last_newline or kind == "txt" else CLEAN[kind].rstrip()
    assert read(save(f"t.{kind}", content.encode("utf-8-sig") * 2)) == TEXTS * 2


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("p.csv", "\ufeffprompt\nAl\n", "\ufeffprompt\nBo\n"),
        ("p.csv", '\ufeff"prompt"\n"Al"\n', '\ufeff"prompt"\n"Bo"\n'),
        ("p.csv", "\ufeffprompt\nAl\n", "\ufeffid;text\n1;Bo\n"),
        ("p.csv", "prompt\nAl\n", "Prompt \nBo\n"),
        ("p.csv", "id,prompt\n1,Al\n", "prompt,id\nBo,2\n"),
        ("p.txt", "id\tprompt\n1\tAl\n", "id\tprompt\n2\tBo\n"),
        ("p.txt", "prompt\nAl\n", "prompt\nBo\n"),
    ],
)
def test_a_joined_files_header_is_not_a_prompt(save, name, first, second):
    prompts = load_prompts(save(name, first + second))
    assert prompts == ["Al", "Bo"] and prompts[1].where.endswith("line 4")


def test_a_byte_order_mark_inside_a_text_is_kept(save):
    assert load_prompts(save("p.csv", "\ufeffprompt\nNice\ufeff\nBo")) == ["Nice\ufeff", "Bo"]


@pytest.mark.parametrize("title", ["Prompts\n", "Conversations\n\n"])
def test_a_title_over_one_column_is_not_its_header(save, title):
    assert load_prompts(save("p.csv", f"{title}prompt\nAl\nBo")) == ["Al", "Bo"]


def test_a_title_with_a_note_over_one_column_is_refused(save):
    with pytest.raises(ValueError, match="the header could be line 1 or line 4"):
        load_prompts(save("p.csv", "Prompts\nFrom May\n\nprompt\nAl"))


def test_a_columns_name_in_quotes_is_text(save):
    path = save("p.csv", 'prompt\n"Al\n\nText\nBo"\n\n"Text"\n')
    assert load_prompts(path) == ["Al\n\nText\nBo", "Text"]


def test_the_rule_of_a_markdown_table_is_not_a_row(save):
    path = save("p.csv", "| id | prompt |\n| :-- | --- |\n| 1 | Al |\n| 2 | Bo |")
    assert load_prompts(path) == ["Al", "Bo"]


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_a_table_saved_as_txt_is_not_read_as_lines(save, read, kind):
    with pytest.raises(ValueError, match=rf"line 1: a \.{kind} file begins like this"):
        read(save(f"t.{kind}.txt", CLEAN[kind]))


@pytest.mark.parametrize("line", ["Call, text, or write", '{"name": "Al"}', "{text"])
def test_a_first_line_may_resemble_a_table(save, line):
    assert load_prompts(save("p.txt", line)) == [line]


@pytest.mark.parametrize("kind", CLEAN)
def test_an_empty_file_has_no_rows(save, kind):
    with pytest.raises(ValueError, match="has no rows"):
        load_prompts(save(f"p.{kind}", "\ufeff\n"))
