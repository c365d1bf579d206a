import json

import pytest
import torch
from typer.testing import CliRunner

import normfast
from normfast.benchmarks import generation, greedy, head, machine, peers, sampling, timing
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
    sizes = {"chat": (1, 8, 6), "read": (1, 100, 1), "batch": (3, 8, 4), "long": (1, 200, 4)}
    monkeypatch.setattr(greedy, "SIZES", {name: greedy.Size(*x) for name, x in sizes.items()})
    monkeypatch.setattr(torch, "compile", lambda function: function)


def faults(record):
    return [(x["workload"], y) for x in record["results"] for y in x["entries"] if not y["ratio"]]


def test_every_workload_agrees_and_is_reported(folder, tmp_path):
    record = normfast.bench(folder, rounds=1, output_dir=tmp_path)
    assert len(record["results"]) == 31 and not faults(record)  # "long" is past its positions
    assert all(result["share_of_limit"] > 0 for result in record["results"])
    assert json.loads((tmp_path / "bench.json").read_text()) == record
    assert (tmp_path / "report.html").read_text().count("<img") == 31
    timed = {row["entry"] for result in record["results"] for row in result["entries"]}
    assert timed >= {"transformers", "torch", "a bare read", "a copy", *peers.installed()}


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3"])
def test_a_chat_model_is_timed_in_its_own_dtype(tmp_path, architecture):
    sizes = {"hidden_size": 128, "intermediate_size": 64, "head_dim": 32, "initializer_range": 0.1}
    tiny.model(architecture, **sizes).bfloat16().save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    record = normfast.bench(tmp_path, only=["batch in bfloat16", "batch in int4"], rounds=1)
    assert len(record["results"]) == 2 and not faults(record)
    timed = {row["entry"] for result in record["results"] for row in result["entries"]}
    assert ({"llama.cpp F16", "llama.cpp Q4_0"} <= timed) == ("llama.cpp" in peers.installed())
    assert record["run"]["processor"]


def test_the_least_time_is_that_of_the_slower_of_memory_and_arithmetic():
    model = tiny.model("llama").bfloat16()
    weights = sum(x.weight.numel() for x in model.modules() if isinstance(x, torch.nn.Linear))
    head, per_token = model.lm_head.weight.numel(), 2 * 2 * 16 * 2  # layers, K and V, width, bytes
    read, step = machine.generation_costs(model, prompts=3, length=10, new=2)
    assert (read.size, step.size) == (2 * weights, 2 * weights + 33 * per_token)
    assert read.operations["half"] == 2 * (30 * (weights - head) + 3 * head)
    rates = dict.fromkeys(machine.limits(1), 1e-9)
    operations = sum(step.operations.values())
    assert machine.least_seconds([step], rates) == pytest.approx(operations)
    slow_memory = rates | {"read, GB/s": 1e-12}
    assert machine.least_seconds([step], slow_memory) == pytest.approx(1000 * step.size)


def test_an_encoder_decoder(tmp_path):
    tiny.save_model(tmp_path, architecture="t5")
    record = normfast.bench(tmp_path, only=["beam", "1 prompt"], rounds=1)
    assert len(record["results"]) == 5 and not faults(record)


def spoiled(result):
    if isinstance(result, tuple):
        return result[0], *map(spoiled, result[1:])
    return result.roll(1, -1) if result.is_floating_point() else (result + 7) % tiny.VOCAB


@pytest.mark.parametrize("part", [sampling, head, generation, greedy])
def test_the_checks_refuse_a_wrong_result(folder, part):
    for name, build in part.workloads(Subject(str(folder))):
        if (name.endswith("1 row") and "sample" in name) or name.endswith("+ 1"):
            continue  # one wrong token may be a likely one too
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
    with pytest.raises(ValueError, match="no workload has 'int2'"):
        normfast.bench(folder, only="int2")
    with pytest.raises(ValueError, match="threads"):
        normfast.bench(folder, threads=0)
    with pytest.raises(FileExistsError, match="not empty"):
        normfast.bench(folder, output_dir=folder)
