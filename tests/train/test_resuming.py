"""Only the run itself resumes, only from a sound checkpoint, and Ctrl-C loses no step."""

import json
import sys

import peft
import pytest
import tokenizers
import torch
from safetensors.torch import load_file

from tests import tiny

CHECKPOINT = "checkpoint/state.safetensors"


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
