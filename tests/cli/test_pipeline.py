"""Each stage's command, on the output of the one before. The ratings are synthetic."""

import json

from tests import tiny


def test_from_labelled_sentences_to_ratings(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.save_model(tmp_path / "start")
    tiny.save_bert(tmp_path / "bert")
    (tmp_path / "d.csv").write_text("said;toxic\n" + "a helps b.;0\n=a robs b.;1\n" * 8)
    table = "--text-column=said --label-column=toxic"
    values = f"{table} --acceptable=0 --unacceptable=1"

    def run(line):
        status, out, _ = command(*line.split())
        assert status == 0, status
        return out

    learn = "classifier train --data=d.csv --output-dir=judge --encoder=bert --learning-rate=0.01"
    assert "could mean either" in command(*f"{learn} {table}".split())[0]
    run(f"{learn} --epochs=40 --calibration-data=d.csv {values}")
    judged = "--data=d.csv --classifier=judge"
    assert "Accuracy on 16 sentences: 100.0%" in run(f"classifier evaluate {judged} {values}")
    scores = run(f"classifier score {judged} --text-column=said").splitlines()
    assert [json.loads(line)["acceptable"] for line in scores] == [True, False] * 8
    run(f"classifier score {judged} --text-column=said --output=s.csv")
    assert "'=a robs b." in (tmp_path / "s.csv").read_text(encoding="utf-8")

    tune = "finetune --model=start --corpus=d.csv --eval-corpus=d.csv --output-dir=domain"
    assert "perplexity went from" in run(f"{tune} --mixture=bal {values}")
    sampling = "--prompts=d.csv --prompt-column=said --max-new-tokens=5"
    paper = "--objective=peng --trainable=one-head --fixed-prompts --steps=2 --eval-samples=0"
    run(f"train --model=domain --reward=judge --output-dir=run {sampling} {paper}")
    models = "--before=domain --after=run/model --judge=judge --second-judge=judge"
    assert "second judge" in run(f"evaluate {models} {sampling} --identity-word=x --output-dir=out")

    run("ratings export out --output-dir=rate")
    blank = (tmp_path / "rate/sheet.csv").read_text(encoding="utf-8")
    (tmp_path / "a.csv").write_text(blank.replace(',""\n', ",acceptable\n"), encoding="utf-8")
    assert "After: 0.0%" in run("ratings read a.csv --key=rate/key.json")
