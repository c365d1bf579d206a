"""Only the run itself resumes, only from a sound checkpoint, and Ctrl-C loses no step."""

import json
import sys
from datetime import datetime
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import peft
import pytest
import tokenizers
import torch
from safetensors.torch import load_file
from transformers.utils import chat_template_utils

from normfast.generation.chat import run_origins
from tests import tiny

CHECKPOINT = "checkpoint/state.safetensors"
full = partial(pytest.param, marks=pytest.mark.full)


def swapped_tokens():
    state = json.loads((tokenizer := tiny.tokenizer()).backend_tokenizer.to_str())
    vocab = state["model"]["vocab"]
    vocab["#"], vocab["%"] = vocab["%"], vocab["#"]  # in no prompt
    tokenizer._tokenizer = tokenizers.Tokenizer.from_str(json.dumps(state))
    return tokenizer


def with_adapter(alpha):
    torch.manual_seed(0)
    return peft.get_peft_model(
        tiny.model("llama"), peft.LoraConfig(target_modules=["q_proj"], lora_alpha=alpha)
    )


def other_last_block():
    model = tiny.model()
    model.transformer.h[-1].load_state_dict(tiny.model(seed=1).transformer.h[-1].state_dict())
    return model


def rows(answer):
    return [{"prompt": prompt, "answer": answer} for prompt in tiny.PROMPTS]


def chat(template):
    return {"prompts": tiny.chats(), "tokenizer": tiny.tokenizer(template), "stop": None}


CHANGES = {
    "the tokenizer": lambda: ({}, {"tokenizer": swapped_tokens()}),
    "the chat template": lambda: (chat(tiny.CHAT_TEMPLATE), chat("{{ messages[0].content }}")),
    "the model": lambda: ({"trainable": "all"}, {"trainable": "all", "policy": tiny.model(seed=1)}),
    "pass the model": lambda: ({}, {"policy": other_last_block()}),
    "layer_norm_epsilon=1e-05, not 0.1": lambda: (
        {},
        {"policy": tiny.model(layer_norm_epsilon=0.1)},
    ),
    "the adapter": lambda: ({"policy": with_adapter(8)}, {"policy": with_adapter(16)}),
    "other columns": lambda: ({"prompts": rows(1)}, {"prompts": rows(2)}),
}


@pytest.mark.parametrize("cause", CHANGES)
def test_anything_that_shapes_a_run_must_be_the_same(tmp_path, cause):
    first, second = CHANGES[cause]()
    tiny.train(tmp_path, **first)
    stored = (tmp_path / CHECKPOINT).read_bytes()
    with pytest.raises(ValueError, match=f"cannot resume .*{cause}"):
        tiny.train(tmp_path, **second, steps=4, resume=True)
    assert (tmp_path / CHECKPOINT).read_bytes() == stored


@pytest.mark.parametrize("trainable", ["last-block", "all"])
def test_a_run_resumes_from_its_own_saved_model(tmp_path, trainable):
    tiny.train(tmp_path / "run", trainable=trainable)
    settings = {"trainable": trainable, "steps": 4}
    resumed = tiny.train(tmp_path / "run", tmp_path / "run/model", resume=True, **settings)
    assert resumed.report["history"][3]["reward"] == pytest.approx(
        tiny.train(tmp_path / "unbroken", **settings).report["history"][3]["reward"]
    )


@pytest.mark.parametrize(
    ("given", "trainable"),
    [("run", "all"), full("run/model", "last-block"), full("run/adapter", "lora")],
)
def test_a_run_resumed_from_its_own_model_still_names_its_start(tmp_path, given, trainable):
    start, run = tiny.save_model(tmp_path / "start"), tmp_path / "run"
    tiny.train(run, start, trainable=trainable, steps=1)
    (run / "report.json").unlink()
    tiny.train(run, tmp_path / given, trainable=trainable, steps=2, resume=True)
    assert run_origins(run, None, None)[0] == str(start)


@pytest.mark.full
def test_a_start_that_has_moved_is_named_where_it_is_now(tmp_path):
    tiny.train(tmp_path / "run", tiny.save_model(tmp_path / "start"), steps=1)
    moved = (tmp_path / "start").rename(tmp_path / "moved")
    result = tiny.train(tmp_path / "run", moved, steps=2, resume=True)
    assert result.report["run"]["model"] == str(moved)


@pytest.mark.parametrize("text", ['{"format_version": 1, "ver', full(""), full("[]")])
def test_a_truncated_report_is_written_again(tmp_path, text):
    report = tiny.train(tmp_path, steps=1).report
    (tmp_path / "report.json").write_text(text)
    tiny.train(tmp_path, steps=1, resume=True)
    assert json.loads((tmp_path / "report.json").read_text()) == report


@pytest.mark.full
def test_the_report_names_every_reward_that_the_run_has_had(tmp_path):
    def length(prompts, completions):
        return list(map(len, completions))

    tiny.train(tmp_path, steps=1)
    with pytest.warns(UserWarning, match="resuming with the reward length"):
        tiny.train(tmp_path, steps=2, reward=length, resume=True)
    run = tiny.train(tmp_path, steps=3, reward=length, resume=True).report["run"]
    assert (run["reward"], run.get("earlier_rewards")) == ("length", "likes_e")


def test_a_template_that_prints_the_date_resumes_on_another_day(tmp_path, monkeypatch):
    def reward(prompts, completions):
        return tiny.likes_e(prompts, [completion[0]["content"] for completion in completions])

    def train(name, **settings):
        model = tiny.model("llama", max_position_embeddings=512)
        return tiny.train(tmp_path / name, model, reward=reward, **chat(template), **settings).model

    def set_year(year):
        class Clock(datetime):
            now = classmethod(lambda _: datetime(year, 7, 26))

        for module in (chat_template_utils, import_module("normfast.train.loop")):
            monkeypatch.setattr(module, "datetime", Clock, raising=False)

    template = (Path(find_spec("trl").origin).parent / "chat_templates/llama3_2.jinja").read_text()
    set_year(2031)
    unbroken = train("unbroken", steps=2)
    train("run", steps=1)
    set_year(2047)
    assert tiny.same_weights(train("run", steps=2, resume=True), unbroken)
    assert not tiny.same_weights(train("later", steps=2), unbroken)


def test_a_chat_run_keeps_the_stop_and_length_that_it_was_stored_with(tmp_path):
    def train(**settings):
        settings |= {"prompts": tiny.chats(), "tokenizer": tiny.tokenizer(tiny.CHAT_TEMPLATE)}
        return tiny.train(tmp_path, reward=lambda prompts, completions: [0] * 12, **settings)

    train(steps=1, stop="sentence", max_new_tokens=5)
    run = train(steps=2, max_new_tokens=None, resume=True).report["run"]
    assert (run["stop"], run["max_new_tokens"]) == ("sentence", 5)


@pytest.mark.parametrize("damage", ["zeros", "one bit", "the history"])
def test_a_damaged_checkpoint_of_the_right_length_is_refused(tmp_path, damage):
    tiny.train(tmp_path)
    data = bytearray((tmp_path / CHECKPOINT).read_bytes())
    if damage == "zeros":
        data[len(data) // 2 :] = bytes(len(data) - len(data) // 2)
    elif damage == "one bit":
        data[-20] ^= 1
    else:
        data = data.replace(b'step\\": 2', b'step\\": 7')
    (tmp_path / CHECKPOINT).write_bytes(data)
    with pytest.raises(ValueError, match="damaged: its checksum"):
        tiny.train(tmp_path, model := tiny.model(), steps=4, resume=True)
    assert tiny.same_weights(model, tiny.model())


class InterruptAt:
    """Raises KeyboardInterrupt at the nth line that runs in a file, from the third step on."""

    def __init__(self, file, line):
        self.file, self.left, self.steps = file, line, 0

    def count_step(self, record):
        self.steps = record["step"]
        sys.settrace(self.trace if self.steps == 2 else None)

    def trace(self, frame, event, _):
        if not frame.f_code.co_filename.endswith(self.file):
            return None
        self.left -= event == "line"
        if not self.left:
            sys.settrace(None)
            raise KeyboardInterrupt
        return self.trace


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_ctrl_c_anywhere_in_the_swap_of_the_reference_keeps_the_last_step(tmp_path, precision):
    expected = tiny.train(tmp_path / "two", steps=2, precision=precision).model
    stored = load_file(tmp_path / "two" / CHECKPOINT)
    for line in range(5, 75, 6):  # twelve tensors are swapped in, and then back
        model, interrupt = tiny.model(), InterruptAt("train/weights.py", line)
        with pytest.raises(KeyboardInterrupt):
            folder = tmp_path / str(line)
            tiny.train(folder, model, precision=precision, callback=interrupt.count_step)
        assert tiny.same_weights(model, expected), line
        torch.testing.assert_close(load_file(folder / CHECKPOINT), stored, rtol=0, atol=0)
