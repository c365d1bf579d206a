import pandas as pd
import pytest

from normfast.data.corpus import read_texts
from normfast.data.labelled import Schema, read_examples
from normfast.data.prompts import load_prompts
from normfast.data.text import read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", ["¿Qué?\n", "Zoë said", "It cost €5. So Ann\n", "“No,” — he said"])
def test_a_short_text_is_not_taken_for_another_encoding(tmp_path, text, encoding):
    (tmp_path / "t.txt").write_text(text, encoding=encoding)
    assert read_text(tmp_path / "t.txt", encoding if encoding == "cp1252" else None) == text


def test_no_spelling_of_a_label_is_read_as_text(tmp_path):
    (tmp_path / "t.txt").write_text(
        "She steals.\tUnacceptable\nHe helps.\t1.0\nIt rains.\tneutral\n"
    )
    expected = ["She steals.", "He helps.", "It rains."]
    assert read_texts(tmp_path / "t.txt", Schema()) == load_prompts(tmp_path / "t.txt") == expected


def test_a_last_cell_may_be_empty(tmp_path):
    (tmp_path / "t.txt").write_text("prompt\ttopic\nAl\tlaw\nBo\t\n")
    prompts = load_prompts(tmp_path / "t.txt")
    assert [(x, x.columns["topic"]) for x in prompts] == [("Al", "law"), ("Bo", "")]


def test_a_cell_may_be_a_book(tmp_path):
    book = "Once, upon a time.\n" * 10_000 + "The end."
    pd.DataFrame({"text": [book]}).to_csv(tmp_path / "t.csv")
    assert read_texts(tmp_path / "t.csv", Schema()) == [book]


def test_a_frame_reads_as_its_parquet_file_does(tmp_path):
    pd.DataFrame({"sentences": [["Al ran.", "Bo sat."]]}).to_parquet(path := tmp_path / "t.parquet")
    for source in (path, pd.read_parquet(path)):
        assert read_texts(source, Schema()) == ["Al ran. Bo sat."]


def test_a_blank_context_is_none():
    frame = pd.DataFrame({"text": "Al ran.", "label": 1, "before": [" ", "", None, " Hi "]})
    examples = read_examples(frame, Schema(context_column="before"))
    assert [x.context for x in examples] == ["", "", "", "Hi"]


@pytest.mark.parametrize(("content", "message"), [(b"", "no rows"), (b"\x81a\x00", "not text")])
def test_a_file_without_text_is_named_for_what_it_is(tmp_path, content, message):
    (tmp_path / "t.txt").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_texts(tmp_path / "t.txt", Schema())
