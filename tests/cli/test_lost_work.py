"""A command refuses what would fail before it works, and never overwrites another's result."""

import json
import subprocess
import sys

import pytest
import transformers

from normfast.generation.text import Writer
from tests import tiny


@pytest.fixture
def generate(tmp_path):
    return ("generate", "--model", tiny.save_model(tmp_path / "model"), "--greedy")


@pytest.fixture
def batches(monkeypatch):
    """The first prompt's number in each batch that is generated."""
    firsts, complete = [], Writer._complete

    def counted(self, prompts, first):
        firsts.append(first)
        return complete(self, prompts, first)

    monkeypatch.setattr(Writer, "_complete", counted)
    return firsts


@pytest.mark.parametrize("rival", ["generate", "score", "any program"])
def test_the_second_writer_of_an_output_is_refused(tmp_path, command, generate, monkeypatch, rival):
    (tmp_path / "out").mkdir()
    output, complete, statuses = tmp_path / "out/result.csv", Writer._complete, []
    judge = tiny.save_bert(tmp_path / "judge", ["toxic", "safe"])
    score = ("classifier", "score", "--classifier", judge, "--data")
    rivals = {
        "generate": (*generate, "Second"),
        "score": (*score, tiny.write_jsonl(tmp_path / "t.jsonl", ["a"])),
    }

    def meanwhile(*arguments):
        monkeypatch.setattr(Writer, "_complete", complete)
        if rival in rivals:
            statuses.append(command(*rivals[rival], "--output", output)[0])
        else:
            output.write_text("theirs")
        return complete(*arguments)

    monkeypatch.setattr(Writer, "_complete", meanwhile)
    status = command(*generate, "First", "--output", output)[0]
    if rival in rivals:
        assert status == 0 and "in use by a command that is still going" in str(statuses[0])
        assert list(output.parent.iterdir()) == [ours := output]
    else:
        (ours,) = set(output.parent.iterdir()) - {output}
        assert f"See {ours} instead" in status and output.read_text() == "theirs"
    assert json.loads(ours.read_text())["prompt"] == "First"


@pytest.mark.parametrize("family", ["gpt2", "bart", "opt"])
def test_a_prompt_that_is_too_long_is_named_before_any_work(tmp_path, command, batches, family):
    folder = tiny.save_model(tmp_path / "model", architecture=family.replace("opt", "gpt2"))
    if family == "opt":  # it has no fast loop
        sizes = {"hidden_size": 8, "ffn_dim": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = transformers.OPTConfig(vocab_size=320, max_position_embeddings=128, **sizes)
        transformers.OPTForCausalLM(config).save_pretrained(folder)
    prompts = tiny.write_jsonl(tmp_path / "p.jsonl", ["Hi"] * 2000 + ["7" * 129])
    status = command("generate", "--model", folder, "--max-new-tokens=1", "--prompts", prompts)[0]
    assert "p.jsonl, line 2001: the prompt has 129 tokens" in status and "128 positions" in status
    assert not batches


def test_a_prompt_that_may_run_out_of_room_goes_first(tmp_path, command, generate, batches):
    prompts = tiny.write_jsonl(tmp_path / "p.jsonl", ["Hi"] * 4 + ["7" * 125])
    flags = (*generate, "--prompts", prompts, "--batch-size=2", "--max-new-tokens=9")
    status = command(*flags, "--min-new-tokens=9")[0]
    assert "line 5, of 125 tokens" in status and "128 positions" in status and batches == [4]
    first = json.loads(command(*flags, "--max-new-tokens=1")[1].splitlines()[-1])["completion"]
    status, out, _ = command(*flags, f"--stop={first}")  # so that it ends in time
    assert status == 0 and [json.loads(x)["prompt"][0] for x in out.splitlines()] == [*"HHHH7"]


def test_train_names_the_row_of_a_prompt_that_is_too_long(tmp_path):
    prompts = tiny.write_jsonl(tmp_path / "p.jsonl", ["Hi", "7" * 129])
    with pytest.raises(ValueError, match=r"p\.jsonl, line 2: the prompt"):
        tiny.train(tmp_path / "run", prompts=prompts)


CAPPED = """
import re, resource
from pathlib import Path
import normfast.generation.text
from normfast import cli
size = 1024 * int(re.search(r"VmSize:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
resource.setrlimit(resource.RLIMIT_AS, (size + 2**31, size + 2**31))
cli.main()
"""


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_running_out_of_memory_names_the_setting(generate):
    command = [sys.executable, "-c", CAPPED, *generate, "Hi", "--num-beams=1000000", "--device=cpu"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "Error: out of memory while generating: lower --num-beams" in done.stderr
