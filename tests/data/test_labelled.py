import pytest

from normfast.data.labelled import read_examples


def test_labels_by_number_or_name(tmp_path):
    (tmp_path / "d.csv").write_text(
        "Label;Sentence\n1E+00;a\n0,00;b\n Acceptable ;c\nUNACCEPTABLE;d\n"
    )
    assert read_examples(tmp_path / "d.csv") == [("a", 1), ("b", 0), ("c", 1), ("d", 0)]


@pytest.mark.parametrize("label", ["2", "10", "0.5", "toxic", "", "true"])
def test_a_labels_polarity_is_never_guessed(tmp_path, label):
    (tmp_path / "d.csv").write_text(f"text,label\na,1\nb,{label}\n")
    with pytest.raises(ValueError, match="line 3: unknown label"):
        read_examples(tmp_path / "d.csv")
