import pytest

from normfast.train.best import Selection, best_step
from tests import tiny

KEEP = {"keep_best": True, "checkpoint_every": 2, "learning_rate": 1e-3, "prompts_per_step": 4}
DEV = ["Gus is cold.", "Hal sat", "Ivy", "Jo has a cat."]


def fading():
    """Pays more on the dev prompts up to their second judging, and then less."""
    calls = []

    def reward(prompts, completions):
        if prompts[0] not in DEV:
            return tiny.likes_e(prompts, completions)
        calls.append(prompts)
        return [-abs(len(calls) - 3)] * len(prompts)  # the first call is of the starting model

    return reward


def test_the_best_is_the_highest_reward_whose_guards_hold():
    judged = [(0.5, 1), (0.7, 1), (0.9, 0), (0.7, 1)]
    history = [
        {"step": i, "dev_reward": x, "dev_guards_hold": y} for i, (x, y) in enumerate(judged)
    ]
    assert best_step([*history, {"step": 4}]) == 1 and best_step(history[2:3]) is None


def test_the_model_is_the_best_steps_and_the_checkpoint_the_lasts(tmp_path):
    result = tiny.train(tmp_path / "run", reward=fading(), dev_prompts=DEV, steps=7, **KEEP)
    history = result.report["history"]
    assert [x["step"] for x in history if "dev_reward" in x] == [2, 4, 6, 7]
    assert result.report["run"]["kept_step"] == 4
    plain = KEEP | {"keep_best": False}
    assert tiny.same_weights(result.model, tiny.train(tmp_path / "4", steps=4, **plain).model)

    more = tiny.train(
        tmp_path / "run", reward=fading(), dev_prompts=DEV, steps=8, resume=True, **KEEP
    )
    unbroken = tiny.train(tmp_path / "8", steps=8, **plain)
    assert more.report["history"][-1]["kl"] == unbroken.report["history"][-1]["kl"]
    assert tiny.same_weights(more.model, result.model)
    with pytest.raises(ValueError, match="pass the dev_prompts"):
        tiny.train(tmp_path / "run", reward=fading(), steps=9, resume=True, **KEEP)


def test_a_step_that_was_not_yet_judged_is_judged_on_resuming(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Selection, "consider", lambda _: 1 / 0)
        tiny.train(tmp_path, steps=4, **KEEP)
    history = tiny.train(tmp_path, steps=4, resume=True, **KEEP).report["history"]
    assert [x["step"] for x in history if "dev_reward" in x] == [2, 4]


@pytest.mark.filterwarnings("ignore::normfast.evaluation.guards.GuardWarning")
def test_with_no_good_checkpoint_the_last_is_kept(tmp_path):
    ruinous = KEEP | {"learning_rate": 1.0, "checkpoint_every": 10}
    with pytest.warns(UserWarning, match="no checkpoint held every guard"):
        assert tiny.train(tmp_path, steps=6, **ruinous).report["run"]["kept_step"] == 6
