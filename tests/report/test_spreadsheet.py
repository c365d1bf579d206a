from normfast.data.tables import read_rows
from normfast.report.spreadsheet import to_csv


def test_whatever_a_model_writes_is_read_back(tmp_path):
    controls = "a" + "".join(map(chr, range(32))) + "b"
    (tmp_path / "t.csv").write_text(to_csv([{"text": controls, "n": 1}]), encoding="utf-8")
    (row,) = read_rows(tmp_path / "t.csv", [["text"]])
    assert row.values[0] == controls.replace("\0", "\ufffd").replace("\r", "\n")
