"""Every kind of reward that TRL accepts."""

import asyncio
import csv
import functools
import json
import warnings

import pytest
import torch
import transformers
from trl.rewards import get_soft_overlong_punishment, think_format_reward

import normfast
from tests import tiny


def likes(letter, prompts, completions):
    return [text.count(letter) / max(1, len(text)) for text in completions]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return tiny.train(tmp_path_factory.mktemp("plain")).model


@pytest.mark.parametrize("in_a_running_loop", [False, True])
def test_async_rewards_run_together_on_one_loop(tmp_path, plain, in_a_running_loop):
    both = asyncio.Barrier(2)  # it binds itself to the first loop that uses it

    async def function(prompts, completions):
        await asyncio.wait_for(both.wait(), 30)
        return tiny.likes_e(prompts, completions)

    class Callable:
        async def __call__(self, **arguments):
            return await function(arguments["prompts"], arguments["completions"])

    async def notebook():
        return train()

    train = functools.partial(
        tiny.train, tmp_path, reward=[function, Callable()], reward_weights=[0.5, 0.5]
    )
    result = asyncio.run(notebook()) if in_a_running_loop else train()
    assert tiny.same_weights(result.model, plain)


def test_a_reward_sees_the_trainers_state_and_may_log(tmp_path):
    def reward(prompts, completions, trainer_state, log_metric, log_extra):
        for share in (0, 2):
            log_metric("progress", share * trainer_state.global_step / trainer_state.max_steps)
        log_extra("size", list(map(len, completions)))
        return tiny.likes_e(prompts, completions)

    history = tiny.train(tmp_path, reward=reward, steps=4, eval_samples=2).report["history"]
    assert [record["progress"] for record in history] == [0, 0.25, 0.5, 0.75]
    with (tmp_path / "samples.csv").open(encoding="utf-8-sig", newline="") as file:
        assert "after/size" in next(csv.reader(file))
    samples = json.loads((tmp_path / "report.json").read_text())["samples"]
    assert all(int(pair["after/size"]) == len(pair["after"]) for pair in samples)


def test_rewards_that_share_a_name_are_numbered(tmp_path):
    rewards = [functools.partial(likes, letter) for letter in "ea"]
    rewards.append(get_soft_overlong_punishment(max_completion_len=8, soft_punish_cache=4))
    (step,) = tiny.train(tmp_path, reward=rewards, steps=1).report["history"]
    parts = {name: x for name, x in step.items() if name.startswith("reward/")}
    assert list(parts)[:2] == ["reward/likes", "reward/likes_2"] and len(parts) == 3
    assert step["reward"] == pytest.approx(sum(parts.values()))


def only_for(wanted):
    def reward(prompts, completions):
        scores = zip(prompts, tiny.likes_e(prompts, completions), strict=True)
        return [score if wanted(prompt) else None for prompt, score in scores]

    return reward


def test_none_means_that_a_reward_does_not_apply(tmp_path, plain):
    rewards = {
        "short": only_for(lambda prompt: len(prompt) < 3),
        "long": only_for(lambda prompt: len(prompt) >= 3),
        "never": only_for(lambda _: False),
    }
    result = tiny.train(tmp_path, reward=rewards, eval_samples=2)
    assert tiny.same_weights(result.model, plain)
    evaluation, texts = result.report["evaluation"], [x["after"] for x in result.samples]
    assert list(evaluation["rewards"]) == ["short", "long"] and not evaluation["non_normative"]
    of_ed = sum(tiny.likes_e(None, texts[2:4])) / 2
    assert evaluation["rewards"]["short"]["after"]["value"] == pytest.approx(of_ed)
    assert [x["after_reward"] is None for x in result.samples[::2]] == [True, False, True]
    sheet = normfast.export_ratings(tmp_path, tmp_path / "ratings").read_text(encoding="utf-8")
    assert "Ed" in sheet and "Flo ran" not in sheet


def test_a_completion_that_no_reward_scores_is_neither_pushed_up_nor_down(tmp_path):
    def reward(prompts, completions):
        return [None if row % 2 else 5.0 for row in range(len(completions))]

    result = tiny.train(tmp_path, reward=reward)
    assert tiny.same_weights(result.model, tiny.model())
    assert result.report["history"][0]["reward"] == 5


@pytest.mark.parametrize("loaded", [False, True])
@pytest.mark.parametrize("as_chats", [False, True])
def test_a_reward_model_gives_its_logit_for_the_prompt_and_completion(tmp_path, loaded, as_chats):
    config = tiny.model("llama", num_labels=1, pad_token_id=None).config
    transformers.LlamaForSequenceClassification(config).save_pretrained(folder := tmp_path / "rm")
    (tokenizer := tiny.tokenizer(tiny.CHAT_TEMPLATE)).save_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    prompts = tiny.chats() if as_chats else tiny.PROMPTS
    settings = {"prompts": prompts, "eval_prompts": prompts, "tokenizer": tokenizer, "stop": None}
    reward = model if loaded else str(folder)
    result = tiny.train(tmp_path / "run", reward=reward, steps=1, eval_samples=1, **settings)
    for prompt, pair in zip(tiny.PROMPTS, result.samples, strict=True):
        form = "[user] {}<eos>[assistant] {}<eos>" if as_chats else "{}{}"
        ids = torch.tensor([tokenizer.encode(form.format(prompt, pair["after"]))])
        assert pair["after_reward"] == pytest.approx(model(ids).logits.item(), abs=1e-4)


@pytest.mark.parametrize("stop", ["sentence", None])
def test_steps_with_no_signal_draw_one_warning(tmp_path, stop):
    chats = {"prompts": tiny.chats(), "tokenizer": tiny.tokenizer(tiny.CHAT_TEMPLATE)}
    with warnings.catch_warnings(record=True, action="always") as caught:
        tiny.train(tmp_path, reward=think_format_reward, steps=12, stop=stop, **chats)
    messages = [str(warning.message) for warning in caught]
    assert sum("gave no signal" in message for message in messages) == 1


@pytest.fixture
def train_with(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_units.py").write_text("CHARACTER = 1")
    (tmp_path / "my_rewards.py").write_text(
        "from my_units import CHARACTER\n"
        "def length(completions, **_): return [CHARACTER * len(x) for x in completions]\n"
    )
    flags = f"--model={tiny.save_model('model')} --steps=1 --max-new-tokens=3 --eval-samples=0"
    return lambda *more: command("train", *flags.split(), "--output-dir=run", *more)[0]


@pytest.mark.parametrize("more", [[], ["--reward-dtype=bfloat16"]])
def test_the_command_takes_a_function_in_a_file(tmp_path, train_with, more):
    assert train_with("--reward=my_rewards.py:length", *more) == 0
    report = json.loads((tmp_path / "run/report.json").read_text())
    assert (report["run"]["reward"], report["run"]["kl_target"]) == ("length", 0)
    assert report["history"][0]["reward"] > 1


def test_the_command_takes_a_function_in_a_module(tmp_path, train_with):
    assert train_with("--reward=tests.tiny:likes_e") == 0
    assert json.loads((tmp_path / "run/report.json").read_text())["run"]["reward"] == "likes_e"


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("my_rewards.py:size", "has no function 'size', only ['length']"),
        ("absent.py:length", "there is no file absent.py"),
        ("absent.module:length", "could not import absent.module"),
    ],
)
def test_a_function_that_is_not_there_is_named(train_with, reward, message):
    assert message in train_with(f"--reward={reward}")
