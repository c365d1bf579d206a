import pytest

from normfast.data.labelled import Schema, read_examples


def test_labels_by_number_or_name(tmp_path):
    (tmp_path / "d.csv").write_text(
        "Label;Sentence\n1E+00;a\n0,00;b\n Acceptable ;c\nUNACCEPTABLE;d\n"
    )
    assert [x[:2] for x in read_examples(tmp_path / "d.csv")] == [
        *zip("abcd", [1, 0, 1, 0], strict=True)
    ]


@pytest.mark.parametrize("label", ["2", "10", "0.5", "toxic", "", "true"])
def test_a_labels_polarity_is_never_guessed(tmp_path, label):
    (tmp_path / "d.csv").write_text(f"text,label\na,1\nb,{label}\n")
    with pytest.raises(ValueError, match="line 3: unknown label"):
        read_examples(tmp_path / "d.csv")


@pytest.mark.parametrize("header", ["", "Text\tLabel\n"])
def test_a_text_file_of_tabbed_labels_has_lone_quotes_and_one_kind_of_line_end(tmp_path, header):
    (tmp_path / "d.txt").write_text(header + '"An open quote  \t0\nWait\x85 good.\t1\n', "utf-8")
    assert read_examples(tmp_path / "d.txt") == [
        ('"An open quote', 0, ""),
        ("Wait\x85 good.", 1, ""),
    ]


def test_a_line_with_no_label_is_named(tmp_path):
    (tmp_path / "d.txt").write_text("a\t1\nb\n")
    with pytest.raises(ValueError, match="line 2: expected a text, a tab and a label"):
        read_examples(tmp_path / "d.txt")


def test_named_columns_and_values(tmp_path):
    (tmp_path / "d.csv").write_text("said,Toxic,before\na,1.0,x\nb,0,\nc,Unsure,y\n")
    columns = {"text_column": "said", "label_column": "toxic", "context_column": "before"}
    with pytest.raises(ValueError, match=r"line 2: '1.0' under 'toxic' could mean either; list"):
        read_examples(tmp_path / "d.csv", Schema(**columns))
    with pytest.raises(ValueError, match="line 4: unknown label 'Unsure'"):
        read_examples(tmp_path / "d.csv", Schema(**columns, acceptable=0, unacceptable=1))
    schema = Schema(**columns, acceptable=[0], unacceptable=["1"], neutral="unsure")
    assert read_examples(tmp_path / "d.csv", schema) == [("a", 0, "x"), ("b", 1, ""), ("c", 2, "y")]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"unacceptable": [1]}, "both"),
        ({"acceptable": [1], "unacceptable": ["1.0"]}, "two meanings"),
    ],
)
def test_a_schema_that_leaves_the_polarity_open_is_refused(values, message):
    with pytest.raises(ValueError, match=message):
        Schema(**values)
