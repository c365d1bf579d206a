import json
from pathlib import Path

import numpy as np
import pytest

from normfast import storage


def fill(draft):
    draft.mkdir()
    (draft / "weights").write_text("hours of work")
    storage.write_json(draft / "record.json", {"epochs": np.int64(1), "rate": np.float32(0.5)})


def test_the_working_directory_is_filled_and_not_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with storage.atomic(Path()) as draft:
        fill(draft)
    assert sorted(x.name for x in Path.cwd().iterdir()) == ["record.json", "weights"]
    assert json.loads(Path("record.json").read_text()) == {"epochs": 1, "rate": 0.5}


@pytest.mark.parametrize("from_inside", [False, True])
def test_a_result_is_kept_if_its_folder_was_taken_meanwhile(tmp_path, monkeypatch, from_inside):
    storage.claim_empty(folder := tmp_path / "out")
    monkeypatch.chdir(folder if from_inside else tmp_path)
    with pytest.raises(OSError, match="not empty") as error, storage.atomic(folder) as draft:
        fill(draft)
        (folder / "weights").write_text("someone else's")
    [kept] = tmp_path.rglob("out-*")
    assert str(kept) in str(error.value)
    assert (kept / "weights").read_text() == "hours of work"
    assert (folder / "weights").read_text() == "someone else's"


def test_a_write_that_is_still_going_is_not_cleared(tmp_path):
    with storage.atomic(path := tmp_path / "notes") as draft:
        draft.write_text("the slower one")
        storage.write_text(path, "the faster one")
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "the slower one"
