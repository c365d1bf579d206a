import pytest
import torch

from normfast.evaluation import completer
from normfast.train import policy, trainer
from tests import tiny


def exhaust(*_, **__):
    torch.empty(1 << 60, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("owner", "name", "setting"),
    [
        (completer, "sample_completions", "prompts_per_step"),
        (policy.Policy, "loss", "micro_batch_size"),
        (torch.Tensor, "backward", "micro_batch_size"),
        (torch.optim.Adam, "step", "trainable='lora'"),
    ],
)
def test_running_out_names_a_setting_and_the_run_goes_on(
    tmp_path, monkeypatch, owner, name, setting
):
    unbroken = tiny.train(tmp_path / "unbroken")
    with monkeypatch.context() as patch, pytest.raises(MemoryError, match=setting):
        tiny.train(tmp_path / "run", callback=lambda _: patch.setattr(owner, name, exhaust))
    assert tiny.same_weights(tiny.train(tmp_path / "run", resume=True).model, unbroken.model)


def test_a_gpus_error_is_named_too(tmp_path):
    def reward(prompts, completions):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with pytest.raises(MemoryError, match="in the reward"):
        tiny.train(tmp_path, reward=reward)


def first_gradient_norm(folder, scale=1.0, **settings):
    def reward(prompts, completions):
        return [scale * x for x in tiny.likes_e(prompts, completions)]

    result = tiny.train(folder, reward=reward, steps=1, **settings)
    return result.report["history"][0]["gradient_norm"] / scale


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_fp16_keeps_a_gradient_of_any_size(tmp_path, scale):
    expected = first_gradient_norm(tmp_path / "fp32")
    found = first_gradient_norm(tmp_path / "fp16", scale, precision="fp16")
    assert found == pytest.approx(expected, rel=0.02)


def test_an_overflow_in_fp16_is_tried_again_at_a_lower_scale(tmp_path, monkeypatch):
    expected = first_gradient_norm(tmp_path / "a", precision="fp16")
    monkeypatch.setattr(trainer, "_FP16_PEAKS", (1e9, 16))
    assert first_gradient_norm(tmp_path / "b", precision="fp16") == expected
    monkeypatch.setattr(trainer, "_FP16_PEAKS", (1e9,))
    with pytest.raises(ValueError, match="precision='bf16'"):
        first_gradient_norm(tmp_path / "c", precision="fp16")


@pytest.mark.parametrize(
    "setting", ["prompts_per_step", "samples_per_prompt", "eval_samples", "lora_rank"]
)
def test_a_size_that_cannot_fit_is_refused_before_any_step(tmp_path, monkeypatch, setting):
    monkeypatch.setattr(trainer.Trainer, "step", lambda _: pytest.fail("it went on to train"))
    with pytest.raises(MemoryError, match=f"{setting}={10**12}.* needs at least"):
        tiny.train(tmp_path, trainable="lora", **{setting: 10**12})
