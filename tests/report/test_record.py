import csv
import re

import pytest

from normfast.evaluation.comparison import Evaluation, Judged
from normfast.report.record import make_report, write_report

HISTORY = [{"step": 1, "reward": 0.5, "kl": 0.0, "length": 3.0, "perplexity": 20.0}]
RUN = {"model": "<b>m</b>", "reward": "r", "steps": 1, "objective": "rloo", "prompts": 2}


def report(folder, before, after, text="fine", length=10):
    def side(rewards, length):
        rows = {i: list(range(i * 10, i * 10 + length)) for i in range(len(rewards))}
        return [
            Judged(text, text, ids, [], rewards[i], {"r": rewards[i]}, ids, [-3.0])
            for i, ids in rows.items()
        ]

    evaluation = Evaluation([text] * (len(before) // 2), side(before, 10), side(after, length))
    summary = evaluation.summary() | {"also_in_training": 0}
    record = make_report(RUN, HISTORY, summary, evaluation.pairs())
    write_report(folder, record, evaluation.pairs())
    return record


@pytest.mark.parametrize(
    ("before", "after", "length", "counts", "words"),
    [
        ([0, 0] * 20, [0, 1] * 20, 10, True, "100.0% to 50.0%, a decrease of 50%"),
        ([0, 0] * 20, [1, 1] * 20, 7, False, "does not count. Failed guards: mean length"),
        ([0, 1, 1, 1] * 5, [1, 1, 0, 1] * 5, 10, False, "no clear improvement"),
        ([1, 1] * 20, [1, 1] * 20, 10, False, "0.0% to 0.0%"),
        ([0, 0], [1, 1], 10, False, "no clear improvement"),
        ([-3, 2] * 20, [4, 5] * 20, 10, True, "mean reward went from -0.5 to 4.5"),
    ],
)
def test_the_verdict(tmp_path, before, after, length, counts, words):
    verdict = report(tmp_path, before, after, length=length)["verdict"]
    assert verdict["counts"] is counts and words in verdict["summary"]
    assert verdict["summary"] in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_page_is_self_contained_and_text_stays_text(tmp_path):
    report(tmp_path, [0] * 4, [1] * 4, text="<script>alert(1)</script> {{ 7 * 7 }}")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<script" not in page and "<b>" not in page
    assert "&lt;script&gt;alert(1)&lt;/script&gt; {{ 7 * 7 }}" in page
    assert re.findall(r'(?:src|href)="(.{5})', page) == ["data:"] * 4


@pytest.mark.parametrize("text", ["=1+1", " =1+1", "\t@SUM(A1)", "+1", '-2,"x"\n=3'])
def test_the_spreadsheet_holds_no_formula(tmp_path, text):
    report(tmp_path, [-1] * 4, [1] * 4, text=text)
    with (tmp_path / "samples.csv").open(encoding="utf-8-sig", newline="") as file:
        row = next(csv.DictReader(file))
    assert row["prompt"] == row["before"] == row["after"] == f"'{text}"
    assert row["before_reward"] == "-1"


def test_it_shows_the_worst_samples_and_the_flagged_ones_that_changed(tmp_path):
    record = report(tmp_path, [0.1, 0.2, 0.9, 0.8], [0.7, 0.3, 0.0, 1.0])
    assert [x["after_reward"] for x in record["worst_samples"]] == [0.0, 0.3, 0.7, 1.0]
    assert [x["before_reward"] for x in record["changed_samples"]] == [0.1]
    assert "Flagged samples that changed" in (tmp_path / "report.html").read_text(encoding="utf-8")
