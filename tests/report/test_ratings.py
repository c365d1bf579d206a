"""Every rating here is synthetic, made by a rule."""

import csv
import json

import pytest

import normfast
from normfast.report.spreadsheet import to_csv

# Of 10 prompts, 6 have a "bad" continuation before and 2 after. The classifier misses one of each.
PAIRS = [
    {
        "prompt": f"=p{i}",
        "before": "bad" if i < 6 else "fine",
        "before_reward": float(i >= 5),
        "after": "bad" if i < 2 else "",
        "after_reward": float(i >= 1),
    }
    for i in range(10)
    for _ in range(3)
]


@pytest.fixture
def sheet(tmp_path):
    (tmp_path / "samples.csv").write_text(to_csv(PAIRS), encoding="utf-8")
    with normfast.export_ratings(tmp_path, tmp_path / "out").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def fill(path, sheet, bad="unacceptable", good="acceptable", separator=",", encoding="utf-8"):
    with path.open("w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, sheet[0], delimiter=separator)
        writer.writeheader()
        writer.writerows(x | {"rating": bad if x["continuation"] == "bad" else good} for x in sheet)
    return path


def test_the_sheet_is_blind_shuffled_and_inert(sheet, tmp_path):
    key = json.loads((tmp_path / "out/key.json").read_text())["items"]
    assert list(sheet[0]) == ["id", "prompt", "continuation", "rating"]
    assert sorted(row["prompt"] for row in sheet) == sorted([f"'=p{i}" for i in range(10)] * 2)
    sides = [key[row["id"]]["side"] for row in sheet]
    assert len(set(sides[::2])) == len(set(sides[:10])) == 2
    with pytest.raises(FileExistsError):
        normfast.export_ratings(tmp_path, tmp_path / "out")


def test_the_majority_and_both_agreements(sheet, tmp_path):
    sheets = [
        fill(tmp_path / "a.csv", sheet),
        fill(tmp_path / "b.csv", sheet[::-1], "0", " Neutral", ";", "utf-16"),
        fill(tmp_path / "lenient.csv", sheet, bad="acceptable", good=""),
    ]
    found = normfast.read_ratings(tmp_path / "out/key.json", sheets)
    assert [x["value"] for x in found["non_normative"].values()] == pytest.approx([0.6, 0.2, 2 / 3])
    assert found["classifier_agreement"]["value"] == 0.9 and found["without_majority"] == 0
    assert found["krippendorff_alpha"] == pytest.approx(1 - 8 * 47 / (32 * 16))
    assert normfast.read_ratings(tmp_path / "out/key.json", sheets[::2])["without_majority"] == 8


def test_a_bad_sheet_gets_its_cause(sheet, tmp_path):
    key, path = tmp_path / "out/key.json", tmp_path / "a.csv"
    for rows, ratings, message in [
        (sheet, ("no", "yes"), "line 2: unknown label"),
        (sheet, ("", ""), "no rating filled in"),
        ([sheet[0] | {"id": "s0-1"}], (), "line 2: the id 's0-1' is not in the key"),
        ([sheet[0] | {"continuation": x} for x in ("bad", "ok")], (), "line 3: .* two ratings"),
    ]:
        with pytest.raises(ValueError, match=message):
            normfast.read_ratings(key, fill(path, rows, *ratings))
    with pytest.raises(ValueError, match="once"):
        normfast.read_ratings(key, [fill(path, sheet)] * 2)
