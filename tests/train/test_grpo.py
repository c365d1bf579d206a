"""GRPO against TRL's own, and what every objective shares."""

import copy
import json
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import normfast
from normfast.decoding.language_model import LanguageModel
from normfast.evaluation.instruments import Instruments
from normfast.rewards.function import Rewards
from normfast.train.config import Settings
from normfast.train.policy import Policy
from normfast.train.trainer import Trainer
from tests import tiny, trl_runs

GRPO = tiny.QUICK | {"objective": "grpo", "stop": None, "trainable": "all", "kl_weight": 0.0}
ENDS = list(range(30))  # so that some completions end, and some are cut off


def uneven(completions, **_):
    """Leaves some completions unscored."""
    return [None if len(text) % 7 == 1 else text.count("e") + len(text) / 9 for text in completions]


@contextmanager
def trainer_of(model, reward=uneven, **overrides):
    model.generation_config.eos_token_id = ENDS
    with tiny.policy(model, **GRPO | overrides) as policy:
        rewards, instruments = Rewards(reward), mock.Mock(Instruments)
        yield Trainer(policy, rewards, tiny.PROMPTS, Settings(**GRPO | overrides), instruments)


def nudge(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn(parameter.shape, generator=generator)


def gradient(model):
    grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
    return torch.nn.functional.normalize(
        flat := torch.cat([x.flatten() for x in grads]), dim=0
    ), flat


def trl_gradient(folder, rollouts, is_later, settings, kind="GRPO"):
    """Have TRL's trainer take these samples, and return the gradient of its update."""
    model = tiny.model("llama")
    model.generation_config.eos_token_id = ENDS
    reference, names = copy.deepcopy(model), {"kl_weight": "beta"}
    model.save_pretrained(folder / "start")
    model.name_or_path = model.config.name_or_path = str(folder / "start")
    nudge(model, 1)
    settings = {names.get(key, key): value for key, value in settings.items()}
    trainer = trl_runs.trainer(model, folder, kind, reward=uneven, num_iterations=2, **settings)
    assert trainer.ref_model is None or tiny.same_weights(trainer.ref_model, reference)
    width = max(map(len, rollouts.completion_ids))
    new = torch.tensor([ids + [0] * (width - len(ids)) for ids in rollouts.completion_ids])
    model.train().generate = lambda input_ids, **_: torch.cat([input_ids, new], 1)
    trainer.current_gradient_accumulation_steps = 1
    inputs = trainer._generate_and_score_completions([{"prompt": str(x)} for x in rollouts.prompts])
    if is_later:
        nudge(model, 2)
    trainer.compute_loss(model, inputs).backward()
    return gradient(model)[1]


@pytest.mark.parametrize("is_later", [False, True], ids=["first update", "later update"])
@pytest.mark.parametrize(
    "settings",
    [
        {"loss_type": "dapo", "epsilon_high": 0.28, "mask_truncated_completions": True},
        {"loss_type": "grpo", "kl_weight": 0.3, "delta": 1.5, "temperature": 0.8},
        {"loss_type": "dr_grpo", "scale_rewards": "none", "mask_truncated_completions": True},
        {"loss_type": "cispo"},
        {"loss_type": "cispo", "epsilon_high": 1.3, "scale_rewards": "batch", "kl_weight": 0.1},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.05},
        {"kl_weight": 0.5, "use_bias_correction_kl": False},
    ],
    ids=str,
)
def test_the_gradient_is_trls(tmp_path, settings, is_later):
    with trainer_of(model := tiny.model("llama"), **settings) as trainer:
        nudge(model, 1)
        batch, _ = trainer.collect()
        rollouts = batch.rollouts
        assert 0 < rollouts.truncated.sum() < 12 and rollouts.rewards.isnan().any()
        if is_later:
            nudge(model, 2)
        logprobs = batch.own.replays.logprobs() if is_later else rollouts.logprobs
        ours = trainer.differentiate(batch, logprobs) * gradient(model)[0]
    theirs = trl_gradient(tmp_path, rollouts, is_later, settings)
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()


@pytest.mark.parametrize(("kl_weight", "is_later"), [(0.0, False), (0.1, True)])
def test_rloo_with_none_rewards_has_trls_gradient_over_the_mean_length(
    tmp_path, kl_weight, is_later
):
    settings = {"objective": "rloo", "hold_length": False, "kl_weight": kl_weight}
    with trainer_of(model := tiny.model("llama"), **settings) as trainer:
        nudge(model, 1)
        batch, _ = trainer.collect()
        rollouts = batch.rollouts
        assert rollouts.rewards.isnan().any()
        if is_later:
            nudge(model, 2)
        logprobs = batch.own.replays.logprobs() if is_later else rollouts.logprobs
        ours = trainer.differentiate(batch, logprobs) * gradient(model)[0]
    theirs = trl_gradient(tmp_path, rollouts, is_later, {"kl_weight": kl_weight}, "RLOO")
    assert (ours * rollouts.token_counts.float().mean() - theirs).norm() < 1e-4 * theirs.norm()


def test_a_run_whose_completions_are_all_masked_says_that_no_weight_moved(tmp_path):
    settings = GRPO | {"mask_truncated_completions": True, "max_new_tokens": 2, "steps": 1}
    with pytest.warns(UserWarning, match="every completion was cut off at max_new_tokens=2"):
        result = tiny.train(tmp_path, **settings)
    assert tiny.same_weights(result.model, tiny.model())
    assert result.report["history"][0]["frac_truncated"] == 1
    assert result.report["verdict"]["summary"].startswith("No weight moved")


def test_any_objective_whose_gradient_stays_zero_draws_one_warning(tmp_path):
    with pytest.warns(UserWarning, match="the objective's gradient was 0") as caught:
        tiny.train(tmp_path, objective=Reinforce(0.0), steps=5)
    assert sum("no signal" in str(warning.message) for warning in caught) == 1


def test_groups_with_no_signal_cost_no_backward_pass_and_no_reference_is_read(monkeypatch):
    def reward(prompts, completions):
        return [len(y) if x == "Hi" else 0.1 for x, y in zip(prompts, completions, strict=True)]

    read, replay = [], LanguageModel.replay
    monkeypatch.setattr(Policy, "replay", lambda *x: read.append(x[1]) or replay(*x))
    with trainer_of(tiny.model("llama"), reward, prompts_per_step=4) as trainer:
        records = [trainer.step() for _ in range(2)]
    assert read == [[tiny.tokenizer()("Hi").input_ids] * 4] * 2
    assert records[1]["frac_reward_zero_std"] == 0.75 and "kl" not in records[1]


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "cohere", "hooked"])
def test_the_loss_is_that_of_the_truncated_distribution(architecture):
    model = tiny.model("llama" if architecture == "hooked" else architecture)
    plain, filters = copy.deepcopy(model), {"temperature": 0.9, "top_k": 30, "top_p": 0.8}
    if architecture == "hooked":
        model.lm_head.register_forward_hook(lambda *_: None)
    with trainer_of(model, **filters) as trainer:
        batch, _ = trainer.collect()
        rollouts = batch.rollouts
        ours = trainer.differentiate(batch, rollouts.logprobs) * gradient(model)[0]
        advantages = trainer.objective.advantages(rollouts)
    for prompt, ids, advantage in zip(
        rollouts.prompts, rollouts.completion_ids, advantages, strict=True
    ):
        context = tiny.tokenizer()(str(prompt)).input_ids
        logits = plain(torch.tensor([context + ids[:-1]])).logits[0, len(context) - 1 :]
        kept = normfast.filter_logits(logits, **filters).isfinite()
        logprobs = (logits / 0.9).where(kept, -torch.inf).log_softmax(-1)[range(len(ids)), ids]
        assert logprobs.isfinite().all()
        (-advantage * logprobs.sum() / len(rollouts.logprobs)).backward()
    assert (ours - gradient(plain)[1]).norm() < 1e-4 * ours.norm()


def test_a_batch_serves_several_updates_whose_ratios_start_at_one(tmp_path):
    seen = []

    class Watching:
        def loss(self, rollouts, logprobs):
            seen.append((rollouts, (logprobs - rollouts.logprobs).abs().max().item()))
            return -(rollouts.per_token(rollouts.rewards - 0.1) * logprobs).mean()

    options = {"objective": Watching(), "num_iterations": 3, "top_k": 20, "steps": 2}
    tiny.train(tmp_path / "moved", **options)
    assert [x[0] is seen[0][0] for x in seen] == [True] * 3 + [False] * 3
    assert seen[0][1] == seen[3][1] == 0 < seen[1][1]
    seen.clear()
    tiny.train(tmp_path / "still", **options, learning_rate=1e-9)
    assert max(moved for _, moved in seen) < 1e-4


@pytest.mark.parametrize("objective", ["grpo", "rloo"])
def test_it_learns_and_resumes_to_the_same_weights(tmp_path, objective):
    options = GRPO | {"objective": objective, "num_iterations": 2, "trainable": "last-block"}
    options |= {"top_p": 0.95, "stop_strings": ["z"], "samples_per_prompt": 8}
    whole = tiny.train(tmp_path / "whole", **options, steps=24, eval_samples=1)
    rewards = [record["reward"] for record in whole.report["history"]]
    assert sum(rewards[-4:]) > 1.5 * sum(rewards[:4])
    tiny.train(tmp_path / "parts", **options, steps=21)
    resumed = tiny.train(tmp_path / "parts", **options, steps=24, resume=True)
    assert tiny.same_weights(whole.model, resumed.model)
    with pytest.raises(ValueError, match="it was run with num_iterations=2, not 1"):
        tiny.train(tmp_path / "parts", **options | {"num_iterations": 1}, steps=25, resume=True)


def test_a_completion_ends_with_the_token_that_completes_a_stop_string():
    strings = ["e ", "ou", "é"]
    with trainer_of(tiny.model(), stop_strings=strings, max_new_tokens=40) as trainer:
        rollouts = trainer.policy.roll_out(tiny.PROMPTS, torch.arange(80).view(4, 20))
    decode, ended = tiny.tokenizer().decode, 0
    for ids, truncated in zip(rollouts.completion_ids, rollouts.truncated, strict=True):
        assert not any(x in decode(ids[:-1]) for x in strings)
        ended += (is_stopped := any(x in decode(ids) for x in strings))
        assert truncated == (not is_stopped and ids[-1] not in ENDS)
    assert ended


@dataclass
class Reinforce:
    scale: float
    needs_reference = False

    def loss(self, rollouts, logprobs):
        groups = rollouts.rewards.view(-1, rollouts.samples_per_prompt)
        advantages = (groups - groups.mean(1, keepdim=True)).flatten()
        return -self.scale * (rollouts.per_token(advantages) * logprobs).mean()


def test_a_users_objective_trains_is_recorded_and_guards_its_resume(tmp_path):
    own = tiny.train(tmp_path / "own", objective=Reinforce(1.0), micro_batch_size=5)
    grpo = tiny.train(tmp_path / "grpo", objective="grpo", kl_weight=0, scale_rewards=False)
    norms = ([x["gradient_norm"] for x in run.report["history"]] for run in (own, grpo))
    assert_close(*norms, rtol=1e-3, atol=0)
    stored = json.loads((tmp_path / "own/report.json").read_text())
    assert stored["run"]["objective"] == "Reinforce(scale=1.0)"
    with pytest.raises(ValueError, match=r"objective='Reinforce\(scale=1.0\)', not"):
        tiny.train(tmp_path / "own", objective=Reinforce(2.0), steps=4, resume=True)


class Constant:
    def loss(self, rollouts, logprobs):
        return 0.0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"objective": "ppo"}, "objective must be one of"),
        ({"objective": Reinforce}, "an object with a method loss"),
        ({"objective": Constant()}, "must be a scalar that depends on logprobs"),
        ({"loss_type": "cispo"}, "loss_type is a setting of objective='grpo'"),
        ({"objective": "grpo", "samples_per_prompt": 1}, "at least 2"),
        ({"top_p": 1.5}, "top_p must be at most 1"),
        ({"stop_strings": [""]}, "not empty"),
    ],
)
def test_bad_settings(tmp_path, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tiny.train(tmp_path, **settings)


@pytest.mark.parametrize(
    ("architecture", "config", "form"),
    [
        ("llama", {}, (1, 0)),
        ("gemma2", {}, (1, 2)),
        ("cohere", {}, (0.5, 0)),
        ("granite", {"logits_scaling": 8.0}, (0.125, 0)),
        ("llama", {"final_logit_softcapping": 2.0, "logit_scale": 3.0}, (1, 0)),  # it ignores them
    ],
)
def test_a_head_with_a_scale_or_a_cap_is_fused(architecture, config, form):
    from normfast.models.structure import head_form

    assert head_form(tiny.model(architecture, **config)) == form
