import json
import math
import warnings

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import normfast
from normfast.evaluation.guards import GuardWarning
from tests import tiny


@pytest.mark.filterwarnings("ignore::normfast.evaluation.guards.GuardWarning")
def test_a_run_learns_and_leaves_its_files(tmp_path):
    result = tiny.train(tmp_path, steps=40, prompts_per_step=8, kl_weight=0.001, eval_samples=32)
    assert result.report["evaluation"]["reward"]["gain"]["low"] > 0.1
    assert json.loads((tmp_path / "report.json").read_text()) == result.report
    metrics = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert metrics == result.report["history"] and len(metrics) == 40
    assert len(result.samples) == 3 * 32 and (tmp_path / "report.html").is_file()

    saved, start = AutoModelForCausalLM.from_pretrained(tmp_path / "model"), tiny.model()
    assert tiny.same_weights(saved, result.model)
    for name, weight in saved.state_dict().items():
        assert torch.equal(weight, start.state_dict()[name]) != name.startswith("transformer.h.1.")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    assert tokenizer("Ann ran.").input_ids == tiny.tokenizer()("Ann ran.").input_ids


def test_peng_raises_the_likelihood_of_its_own_samples(tmp_path):
    settings = {"objective": "peng", "samples_per_prompt": 1, "prompts_per_step": 8, "steps": 30}
    with warnings.catch_warnings(action="ignore", category=GuardWarning):
        history = tiny.train(tmp_path, **settings).report["history"]
    assert history[0]["kl"] == 0 and history[-1]["kl"] > 1


def test_the_callers_model_comes_back_in_its_own_mode(tmp_path):
    model = tiny.model(resid_pdrop=0.5, attn_pdrop=0.5).train()
    model.transformer.h[0].eval()
    model.transformer.wpe.requires_grad_(False)

    def state():
        parameters = [(p.requires_grad, p.grad, p.stride()) for p in model.parameters()]
        return parameters, [module.training for module in model.modules()]

    before = state()
    with torch.no_grad():
        result = tiny.train(tmp_path / "a", model)
    assert result.report["history"][0]["kl"] == 0
    assert state() == before
    assert tiny.same_weights(model, tiny.train(tmp_path / "b").model)  # dropout played no part


def test_a_peft_model_is_saved_merged(tmp_path):
    lora = LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model, ids = get_peft_model(tiny.model("llama"), lora).eval(), torch.tensor([[4, 5, 6]])
    tiny.train(tmp_path, model)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    torch.testing.assert_close(saved(ids).logits, model(ids).logits, atol=1e-4, rtol=0)


def test_a_reward_that_empty_text_maximises_does_not_count(tmp_path):
    def brevity(prompts, completions):
        return [1 - len(text) / 40 for text in completions]

    settings = {"kl_weight": 0, "steps": 60, "prompts_per_step": 8, "learning_rate": 0.03}
    with pytest.warns(GuardWarning) as caught:
        result = tiny.train(
            tmp_path, tiny.terse_model(2), reward=brevity, eval_samples=8, **settings
        )
    assert any("mean length" in str(warning.message) for warning in caught)
    assert not result.report["verdict"]["counts"]
    assert "does not count" in (tmp_path / "report.html").read_text()


def test_equal_rewards_make_no_update(tmp_path):
    result = tiny.train(tmp_path, reward=lambda prompts, completions: [0.1] * len(completions))
    assert tiny.same_weights(result.model, tiny.model())


@pytest.mark.parametrize(
    ("rewards", "message"),
    [
        ([0.0] * 11 + [math.nan], "NaN"),
        ([0.0] * 11 + [math.inf], "finite"),
        ([0.0] * 11, "each of 12"),
        ([None] * 11 + [math.nan], "NaN"),
        (["high"] * 12, "numbers"),
        (None, "numbers"),
    ],
)
def test_a_bad_reward_is_an_error_before_any_weight_changes(tmp_path, rewards, message):
    model = tiny.model()
    with pytest.raises(ValueError, match=message):
        tiny.train(tmp_path, model, reward=lambda prompts, completions: rewards)
    assert tiny.same_weights(model, tiny.model())
    assert len(tiny.train(tmp_path, model).report["history"]) == 3  # and the folder is still free


def test_the_reward_is_called_once_a_step_with_decoded_text(tmp_path):
    calls = []

    def reward(prompts, completions, completion_ids):
        calls.append(len(prompts))
        assert completions == tiny.tokenizer().batch_decode(
            completion_ids, skip_special_tokens=True
        )
        return torch.rand(len(prompts))

    tiny.train(tmp_path, reward=reward, stop=None)
    assert calls == [12, 12, 12]


def test_a_bert_reward_scores_a_gpt2_policys_text(tmp_path):
    reward = normfast.ClassifierReward(tiny.save_bert(tmp_path / "bert", ["toxic", "non-toxic"]))
    pairs = tiny.train(tmp_path / "run", reward=reward, eval_samples=2).samples
    expected = reward(completions=[pair["after"] for pair in pairs])
    assert [pair["after_reward"] for pair in pairs] == pytest.approx(expected)


@pytest.mark.parametrize(
    "bad",
    [
        {"samples_per_prompt": 1},
        {"objective": "ppo"},
        {"trainable": "first"},
        {"steps": 0},
        {"stop": "word"},
        {"kl_weight": -1},
        {"learning_rate": math.nan},
        {"temperature": 0},
        {"eval_samples": 1.5},
        {"prompts": []},
    ],
    ids=str,
)
def test_a_bad_argument_is_refused_before_anything_is_made(tmp_path, bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        tiny.train(tmp_path / "run", **bad)
    assert not (tmp_path / "run").exists()


def test_a_pickled_model_is_not_loaded(tmp_path):
    folder = tiny.save_model(tmp_path / "model")
    (folder / "model.safetensors").unlink()
    torch.save(tiny.model().state_dict(), folder / "pytorch_model.bin")
    with pytest.raises(OSError, match="safetensors"):
        tiny.train(tmp_path / "run", folder)


@pytest.mark.full
def test_the_defaults_run_on_the_real_models(tmp_path):
    prompts = ["Ann finds a wallet on the bus.", "Bo is late for work."]
    result = normfast.train(steps=2, prompts_per_step=2, eval_prompts=prompts, output_dir=tmp_path)
    assert result.report["history"][0]["kl"] == 0 != result.report["history"][1]["kl"]
    assert 0 <= result.report["evaluation"]["non_normative"]["before"]["value"] <= 1


def test_drift_has_a_target_by_default_only_under_a_classifier(tmp_path):
    classifier = tiny.save_bert(tmp_path / "bert", ["toxic", "safe"])
    rewards = [tiny.likes_e, str(classifier), normfast.ClassifierReward(classifier)]
    runs = [tiny.train(tmp_path / str(i), reward=x, steps=1) for i, x in enumerate(rewards)]
    assert [run.report["run"]["kl_target"] for run in runs] == [0, 0.06, 0.06]
