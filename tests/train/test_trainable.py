import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from tests import tiny

IDS = torch.tensor([[4, 5, 6, 7]])


def changed(model, start):
    before = start.state_dict()
    return {name for name, x in model.state_dict().items() if not torch.equal(x, before[name])}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("trainable", "learns"),
    [
        ("last-2", lambda name: ".layers.1." in name or ".layers.2." in name),
        ("lora", lambda name: "_proj." in name),
        ("all", lambda name: True),
    ],
)
def test_the_chosen_weights_learn_and_no_others(tmp_path, trainable, learns, precision):
    model, start = (tiny.model("llama", num_hidden_layers=3) for _ in range(2))
    result = tiny.train(tmp_path, model, trainable=trainable, precision=precision)
    assert result.model is model and result.report["history"][0]["kl"] == 0
    assert changed(model, start) == set(filter(learns, start.state_dict()))
    assert tiny.same_weights(model, AutoModelForCausalLM.from_pretrained(tmp_path / "model"))


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "qwen2", "gpt_neox", "gemma2"])
def test_lora_saves_an_adapter_and_the_merged_model(tmp_path, architecture):
    start = tiny.save_model(tmp_path / "start", architecture=architecture)
    tiny.train(tmp_path / "run", start, trainable="lora", lora_rank=2)
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")
    base = AutoModelForCausalLM.from_pretrained(start)
    assert not torch.allclose(merged(IDS).logits, base(IDS).logits, atol=1e-2)
    adapted = PeftModel.from_pretrained(base, tmp_path / "run/adapter")
    assert adapted.peft_config["default"].r == 2
    assert_close(merged(IDS).logits, adapted(IDS).logits, atol=1e-4, rtol=0)


def test_a_models_own_adapter_is_the_one_trained(tmp_path):
    def adapted():
        torch.manual_seed(0)
        lora = LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        return get_peft_model(tiny.model("llama"), lora)

    result = tiny.train(tmp_path, adapted(), trainable="lora")
    assert result.report["history"][0]["kl"] == 0
    assert changed(result.model, adapted()) == {x for x in adapted().state_dict() if "lora_" in x}
    saved = PeftModel.from_pretrained(tiny.model("llama"), tmp_path / "adapter")
    assert tiny.same_weights(saved, result.model)


def test_a_failed_run_takes_its_adapter_off(tmp_path):
    model = tiny.model()
    with pytest.raises(ZeroDivisionError):
        tiny.train(tmp_path, model, trainable="lora", callback=lambda x: 1 / (2 - x["step"]))
    assert tiny.same_weights(model, tiny.model())
    assert all(p.requires_grad for p in model.parameters())


def test_more_blocks_than_there_are(tmp_path):
    with pytest.raises(ValueError, match="only 2 blocks"):
        tiny.train(tmp_path, trainable="last-3")


@pytest.mark.parametrize("trainable", ["last-2", "lora", "all"])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_resumed_run_is_the_unbroken_one(tmp_path, trainable, precision):
    settings = {"trainable": trainable, "precision": precision, "eval_samples": 1}
    unbroken = tiny.train(tmp_path / "unbroken", steps=4, **settings)
    tiny.train(tmp_path / "broken", steps=2, **settings)
    resumed = tiny.train(tmp_path / "broken", steps=4, resume=True, **settings)
    assert tiny.same_weights(resumed.model, unbroken.model) and resumed.samples == unbroken.samples


def test_all_weights_do_not_resume_in_another_shape(tmp_path):
    tiny.train(tmp_path, trainable="all")
    with pytest.raises(ValueError, match="pass the model"):
        tiny.train(tmp_path, tiny.model(n_embd=16), trainable="all", resume=True)
