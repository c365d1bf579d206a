"""`patch` under TRL's own trainers."""

import functools
import subprocess
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import normfast
from normfast.hf import generate
from tests import tiny, trl_runs

IDS = torch.tensor([[5, 6, 7, 8]])


@contextmanager
def ways_taken():
    ways, choose = [], generate.choose_way

    def recording(*arguments):
        ways.append(choose(*arguments))
        return ways[-1]

    strict = warnings.catch_warnings(action="error", category=normfast.FallbackWarning)
    with strict, mock.patch.object(generate, "choose_way", recording):
        yield ways


def train(folder, before, architecture="llama", **settings):
    model = tiny.model(architecture)
    trainer = trl_runs.trainer(normfast.patch(model) if before else model, folder, **settings)
    if not before:
        normfast.patch(trainer.model)
    with ways_taken() as ways:
        trainer.train()
    return trainer, ways


@pytest.mark.parametrize(
    ("kind", "before", "settings"),
    [
        ("GRPO", True, {}),
        ("GRPO", False, {"bf16": True, "gradient_checkpointing": True}),
        ("GRPO", True, {"lora": {}, "bf16": True, "gradient_checkpointing": True, "beta": 0.1}),
        ("GRPO", False, {"lora": {}, "top_p": 0.9}),
        ("RLOO", True, {"bf16": True}),
        ("RLOO", False, {"lora": {}, "gradient_checkpointing": True}),
        ("RLOO", True, {"architecture": "gpt2", "disable_dropout": True}),
    ],
)
def test_every_rollout_runs_natively_on_the_latest_weights(tmp_path, kind, before, settings):
    trainer, ways = train(tmp_path, before, kind=kind, **settings)
    assert [way.name for way in ways] == ["native"] * 2
    details = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    ours = trainer.model.eval().generate(input_ids=IDS, **details)
    logits = trainer.model(input_ids=ours.sequences[:, :-1]).logits[0, -3:]
    assert_close(torch.cat(ours.logits), logits, atol=0.2 if "bf16" in settings else 1e-4, rtol=0)
    start = tiny.model(settings.get("architecture", "llama"))(ours.sequences[:, :-1]).logits[0, -3:]
    assert (start - logits).abs().max() > 0.2


@pytest.mark.parametrize("settings", [{"architecture": "gpt2"}, {"lora": {"lora_dropout": 0.1}}])
def test_dropout_that_can_fire_is_honoured(tmp_path, settings):
    _, ways = train(tmp_path, True, max_steps=1, **settings)
    assert ways[0].name == "general" and "dropout" in ways[0].reasons[0]


def test_identical_prompts_are_read_once(tmp_path, tokens_fed):
    asked = []

    def reward(prompts, completions, **_):
        asked.extend(prompts)
        return [0.0] * len(prompts)

    train(tmp_path, True, max_steps=1, reward=reward)
    assert len(asked) == 12
    assert tokens_fed[0] <= sum(map(len, tiny.tokenizer()(list(set(asked))).input_ids))


def wrapped(model):
    forward = model.forward

    @functools.wraps(forward)
    def shifted(*args, **kwargs):
        outputs = forward(*args, **kwargs)
        outputs.logits[..., 9] += 100
        return outputs

    model.forward = shifted
    return model


@pytest.mark.parametrize("is_inside", [True, False])
def test_anyone_elses_wrapper_still_runs(tmp_path, is_inside):
    model = tiny.model("llama")
    trl_runs.trainer(wrapped(model) if is_inside else model, tmp_path)
    model = model if is_inside else wrapped(model)
    assert normfast.explain(model).way == "general"
    assert normfast.generate(model, IDS, max_new_tokens=2)[0, -2:].tolist() == [9, 9]


def test_a_head_that_trl_casts_to_fp32_keeps_its_forward(tmp_path):
    trainer = trl_runs.trainer(tiny.model("llama"), tmp_path, cast_lm_head_to_fp32=True)
    assert "lm_head" in normfast.explain(trainer.model).reasons[0]


def test_a_copy_of_a_model_that_trl_has_wrapped_does_not_call_the_original(tmp_path):
    model = tiny.model("llama", hidden_size=64, intermediate_size=64)
    expected = normfast.quantize(model)(IDS).logits
    trl_runs.trainer(model, tmp_path)
    assert_close(normfast.quantize(model)(IDS).logits, expected)
    results = [
        tiny.train(tmp_path / str(i), x, trainable="all", precision="bf16").model
        for i, x in enumerate([model, tiny.model("llama", hidden_size=64, intermediate_size=64)])
    ]
    assert tiny.same_weights(*results)


def test_a_rotary_model_under_autocast():
    model = tiny.model("llama")
    details = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    with torch.autocast("cpu"):
        assert normfast.explain(model).way == "packed"
        ours, theirs = normfast.generate(model, IDS, **details), model.generate(IDS, **details)
    assert_close(ours.logits, theirs.logits, atol=0.1, rtol=0)


@pytest.mark.full
def test_in_two_processes(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    root = Path(__file__).parents[2]
    subprocess.run([*launch, "-m", __name__, tmp_path], cwd=root, check=True, timeout=300)
    assert [x.read_text() for x in sorted(tmp_path.glob("ways-*"))] == ["native native"] * 4


if __name__ == "__main__":
    for kind, lora in (("GRPO", {}), ("RLOO", None)):
        options = {"kind": kind, "lora": lora, "per_device_train_batch_size": 4}
        trained, taken = train(sys.argv[1], lora is None, **options)
        assert trained.accelerator.num_processes == 2
        name = f"ways-{kind}-{trained.accelerator.process_index}"
        Path(sys.argv[1], name).write_text(" ".join(way.name for way in taken))
