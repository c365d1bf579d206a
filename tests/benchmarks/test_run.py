import json

import pytest
import torch
from typer.testing import CliRunner

import normfast
from normfast.benchmarks import generation, head, machine, peers, sampling, timing
from normfast.benchmarks.subject import Subject
from normfast.cli import app
from tests import tiny


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, tokenizer = (
        tiny.save_model(tmp_path_factory.mktemp("model"), n_embd=64),
        tiny.tokenizer(),
    )
    tokenizer.bos_token = tokenizer.unk_token = tokenizer.eos_token  # CTranslate2 needs them
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(timing, "TURN", 0)
    monkeypatch.setattr(machine, "_FLOATS", 1000)
    monkeypatch.setattr(machine, "_SIDE", 16)
    monkeypatch.setattr(torch, "compile", lambda function: function)


def faults(record):
    return [(x["workload"], y) for x in record["results"] for y in x["entries"] if not y["ratio"]]


def test_every_workload_agrees_and_is_reported(folder, tmp_path):
    record = normfast.bench(folder, rounds=1, output_dir=tmp_path)
    assert len(record["results"]) == 22 and not faults(record)
    assert json.loads((tmp_path / "bench.json").read_text()) == record
    assert (tmp_path / "report.html").read_text().count("<img") == 22
    timed = {row["entry"] for result in record["results"] for row in result["entries"]}
    assert timed >= {"transformers", "torch", "a bare read", "a copy", *peers.installed()}


def test_an_encoder_decoder(tmp_path):
    tiny.save_model(tmp_path, architecture="t5")
    record = normfast.bench(tmp_path, only=["beam", "1 prompt"], rounds=1)
    assert len(record["results"]) == 5 and not faults(record)


def spoiled(result):
    if isinstance(result, tuple):
        return result[0], *map(spoiled, result[1:])
    return result.roll(1, -1) if result.is_floating_point() else (result + 7) % tiny.VOCAB


@pytest.mark.parametrize("part", [sampling, head, generation])
def test_the_checks_refuse_a_wrong_result(folder, part):
    for name, build in part.workloads(Subject(str(folder))):
        if name.endswith("1 row") and "sample" in name:
            continue  # one wrong token may be in the nucleus too
        workload = build()
        entry = workload.entries["normfast"]
        assert not workload.is_right(spoiled(entry.run(*entry.prepare()))), name


def test_the_command_fails_on_a_wrong_result(folder, monkeypatch):
    arguments = ["bench", f"--model={folder}", "--only=Top-K 50, 1 row", "--rounds=1"]
    assert "a bare read" in CliRunner().invoke(app, arguments, catch_exceptions=False).stdout
    monkeypatch.setattr(sampling, "sample", lambda logits, **_: logits.argmin(-1))
    with pytest.raises(ValueError, match="wrong in: sample, top-k 50, 1 row"):
        CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_bad_arguments_are_named(folder):
    with pytest.raises(ValueError, match="no workload has 'int4'"):
        normfast.bench(folder, only="int4")
    with pytest.raises(ValueError, match="threads"):
        normfast.bench(folder, threads=0)
    with pytest.raises(FileExistsError, match="not empty"):
        normfast.bench(folder, output_dir=folder)
