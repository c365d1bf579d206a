import inspect
import json
import subprocess
import sys

import pytest

import normfast
from normfast import cli
from normfast.ops.cpu import BUILDS
from tests import tiny


@pytest.fixture
def flags(tmp_path):
    (tmp_path / "p.txt").write_text("[/bold] <script>\n=1+1\n")
    return [
        f"--model={tiny.save_model(tmp_path / 'model')}",
        f"--reward={tiny.save_bert(tmp_path / 'bert', ['no', 'yes'])}",
        "--good-label=yes",
        f"--prompts={tmp_path / 'p.txt'}",
        f"--eval-prompts={tmp_path / 'p.txt'}",
        f"--output-dir={tmp_path / '[/bold]'}",
        "--max-new-tokens=4",
        "--stop=none",
    ]


def test_version(command):
    assert command("--version")[:2] == (0, f"normfast {normfast.__version__}\n")


def test_every_command_prints_its_help(command):
    groups = {"": cli.app} | {x.name: x.typer_instance for x in cli.app.registered_groups}
    for name, group in groups.items():
        for rest in ([], *([x.callback.__name__] for x in group.registered_commands)):
            status, out, _ = command(*name.split(), *rest, "--help")
            assert status == 0 and "Usage" in out


def test_info(command):
    status, out, _ = command("info")
    assert status == 0 and "cpu" in out and f"instruction set: {list(BUILDS)[-1]}" in out


def test_info_checks_every_build_and_fails_if_one_is_wrong(command, monkeypatch):
    status, out, _ = command("info", "--check")
    assert status == 0 and out.count("on cpu: matches the reference") == len(BUILDS)
    monkeypatch.setattr("normfast.ops.check.disagreements", lambda *_: ["sample in float16"])
    status, out, _ = command("info", "--check")
    assert status == 1 and "WRONG: sample in float16" in out


def test_train_then_refuse_then_resume(command, flags, tmp_path):
    status, out, errors = command("train", *flags, "--steps=10")
    assert status == 0 and f"{tmp_path}/[/bold]/report.html" in out
    assert all(word in errors for word in ("10/10", "reward", "KL", "length"))
    assert "already holds a run" in command("train", *flags, "--steps=11")[0]
    assert command("train", *flags, "--steps=11", "--resume")[0] == 0
    run = json.loads((tmp_path / "[/bold]/report.json").read_text())["run"]
    assert (run["steps"], run["stop"]) == (11, None)


@pytest.mark.full
def test_python_dash_m(flags, tmp_path):
    subprocess.run([sys.executable, "-m", "normfast.train", *flags, "--steps=1"], check=True)
    assert (tmp_path / "[/bold]/model/model.safetensors").is_file()


def test_an_error_is_one_line_of_inert_text(command, tmp_path):
    (tmp_path / "\x1b[2J.csv").write_text("[/bold]\n")
    message, _, _ = command("train", "--prompts", tmp_path / "\x1b[2J.csv")
    assert message.startswith("Error: ") and message.isprintable() and "[/bold]" in message


def test_the_command_mirrors_the_function():
    flags, arguments = (inspect.signature(f).parameters for f in (cli.train.train, normfast.train))
    flags, arguments = ({name: p.default for name, p in x.items()} for x in (flags, arguments))
    assert flags.pop("good_label") is flags.pop("bad_labels") is arguments.pop("callback") is None
    of_a_reward = inspect.signature(normfast.ClassifierReward).parameters
    assert flags.pop("reward_dtype") == of_a_reward["dtype"].default
    assert flags == arguments | {"reward": None}  # a repeatable flag leaves the default to it


def test_a_reward_in_half_precision(command, flags, tmp_path):
    rewards = []
    for dtype in ("float32", "bfloat16"):
        own = [f"--reward-dtype={dtype}", f"--output-dir={tmp_path / dtype}", "--eval-samples=0"]
        assert command("train", *flags, *own, "--steps=1")[0] == 0
        rewards.append(json.loads((tmp_path / dtype / "metrics.jsonl").read_text())["reward"])
    assert 0 < abs(rewards[0] - rewards[1]) < 0.05
    assert "dtype must be" in command("train", *flags, "--reward-dtype=int2")[0]


def test_several_rewards_with_their_weights_and_labels(command, tmp_path):
    flags = [f"--model={tiny.save_model(tmp_path / 'model')}", f"--output-dir={tmp_path / 'run'}"]
    flags += ["--steps=1", "--eval-samples=0", "--max-new-tokens=3"]
    for name, weight in (("a", 2), ("b", -1)):
        flags += [f"--reward={tiny.save_bert(tmp_path / name, ['x', name])}"]
        flags += [f"--reward-weights={weight}", f"--good-label={name}"]
    assert command("train", *flags[:-1])[0] != 0 == command("train", *flags)[0]
    step = json.loads((tmp_path / "run/metrics.jsonl").read_text())
    a, b = (step[f"reward/{tmp_path / name}: {name}"] for name in "ab")
    assert step["reward"] == pytest.approx(2 * a - b)


def test_classifier_train(command, tmp_path):
    data = tmp_path / "d.csv"
    data.write_text("text,label\na helps,1\na robs,0\n")
    flags = ["--data", data, "--eval-data", data, "--encoder", tiny.save_bert(tmp_path / "bert")]
    status, out, _ = command("classifier", "train", *flags, "--output-dir", tmp_path / "out")
    assert status == 0 and "Accuracy on" in out
    assert len(normfast.ClassifierReward(tmp_path / "out")(completions=["a"])) == 1
