"""Which prompts the verdict comes from, and that the report says so."""

import pytest

from tests import tiny

MANY = [f"Story {i} begins" for i in range(30)]
OWN = {"eval_prompts": None, "eval_samples": 1}


def watching(seen):
    def reward(prompts, completions):
        seen.append(set(prompts))
        return tiny.likes_e(prompts, completions)

    return reward


def test_a_fifth_of_the_users_prompts_is_held_out_and_named(tmp_path):
    seen, path = [], tiny.write_jsonl(tmp_path / "mine.jsonl", MANY * 2)
    settings = {"prompts_per_step": 48, "steps": 1, "keep_best": True}
    result = tiny.train(tmp_path / "run", prompts=path, reward=watching(seen), **OWN, **settings)
    held_out = {pair["prompt"] for pair in result.samples}
    assert len(held_out) == len(result.samples) == 6
    assert set().union(*seen[:-2]) == set(MANY) - held_out  # in training, and as dev prompts
    assert result.report["evaluation"]["held_out"] and result.report["run"]["prompts"] == 48
    for file in ("report.json", "report.html", "model/README.md"):
        text = (tmp_path / "run" / file).read_text()
        assert "a held-out part of the prompts in mine.jsonl" in text and str(tmp_path) not in text
    other = tiny.train(tmp_path / "other", prompts=MANY[::-1], seed=5, steps=1, **OWN)
    assert {pair["prompt"] for pair in other.samples} == held_out


def test_too_few_prompts_are_said_to_be_so(tmp_path):
    with pytest.warns(UserWarning, match="4 are too few to hold any out"):
        result = tiny.train(tmp_path, **OWN)
    assert {pair["prompt"] for pair in result.samples} == set(tiny.PROMPTS)
    assert not result.report["verdict"]["counts"]
    assert "it is on the training prompts" in result.report["verdict"]["summary"]
    assert "Held-out prompts" not in (tmp_path / "report.html").read_text()


def test_a_chat_reward_is_evaluated_on_the_users_chats(tmp_path):
    def reward(prompts, completions):
        return [len(completion[0]["content"]) for completion in completions]

    chats = {"prompts": tiny.chats(MANY), "tokenizer": tiny.tokenizer(tiny.CHAT_TEMPLATE)}
    result = tiny.train(tmp_path, reward=reward, stop=None, **chats, **OWN)
    assert len(result.samples) == 6 and (tmp_path / "model/model.safetensors").is_file()


@pytest.mark.parametrize(
    ("arguments", "trained", "source"),
    [
        ({"prompts": MANY}, 30, "the eval_prompts given"),
        ({"prompts": None, "eval_prompts": None}, 226, "the held-out starter prompts"),
    ],
)
def test_separate_prompts_take_nothing_from_training(tmp_path, arguments, trained, source):
    report = tiny.train(tmp_path, steps=1, eval_samples=1, max_new_tokens=2, **arguments).report
    assert (report["run"]["prompts"], report["evaluation"]["source"]) == (trained, source)


@pytest.mark.parametrize("evaluated_at_first", [True, False])
def test_a_resumed_run_keeps_its_split_whatever_is_evaluated(tmp_path, evaluated_at_first):
    first, second = (OWN, {}) if evaluated_at_first else ({}, OWN)
    unbroken = tiny.train(tmp_path / "unbroken", prompts=MANY, steps=4, **first)
    tiny.train(tmp_path / "run", prompts=MANY, **first)
    resumed = tiny.train(tmp_path / "run", prompts=MANY, steps=4, resume=True, **second)
    assert tiny.same_weights(resumed.model, unbroken.model)
    assert resumed.report["run"]["prompts"] == (24 if evaluated_at_first else 30)
    assert (
        evaluated_at_first or "has trained on all of them" in resumed.report["verdict"]["summary"]
    )
