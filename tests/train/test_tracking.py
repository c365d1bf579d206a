import posixpath
import re

import accelerate.tracking
import pytest
from huggingface_hub import ModelCard
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests import tiny


def test_tensorboard_and_the_callback_get_every_step_across_a_resume(tmp_path):
    seen = []
    for steps in (2, 3):
        listeners = {"report_to": "tensorboard", "callback": seen.append}
        result = tiny.train(tmp_path, steps=steps, resume=steps > 2, **listeners)
    assert seen == result.report["history"]
    events = EventAccumulator(str(tmp_path / "logs/normfast")).Reload().Scalars("reward")
    assert {x.step: x.value for x in events} == pytest.approx(
        {x["step"]: x["reward"] for x in seen}
    )


def test_a_tracker_that_is_unknown_or_absent_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(accelerate.tracking, "get_available_trackers", list)
    with pytest.raises(ValueError, match="must be among"):
        tiny.train(tmp_path, report_to="chalkboard")
    with pytest.raises(ValueError, match="pip install wandb"):
        tiny.train(tmp_path, report_to=["wandb"])


@pytest.mark.parametrize("word", ["none", ["none"]])
def test_none_is_no_tracker(tmp_path, word):
    tiny.train(tmp_path, steps=1, report_to=word)
    assert not (tmp_path / "logs").exists()


def recording(name, logged):
    def log(self, values, step):
        logged.append(values)

    members = {"name": name, "requires_logging_directory": False, "tracker": None, "log": log}
    return type(
        name, (accelerate.tracking.GeneralTracker,), members | {"__init__": lambda *_: None}
    )


def test_a_registered_tracker_is_found_by_its_name(tmp_path, monkeypatch):
    known, logged = accelerate.tracking.LOGGER_TYPE_TO_CLASS, []
    monkeypatch.setitem(known, "chalkboard", recording("chalkboard", logged))
    result = tiny.train(tmp_path, steps=1, report_to="chalkboard")
    assert logged == result.report["history"]


def test_all_is_each_installed_tracker_once(tmp_path, monkeypatch):
    logged = []
    monkeypatch.setattr(accelerate.tracking, "get_available_trackers", lambda: ["aim"])
    monkeypatch.setitem(accelerate.tracking.LOGGER_TYPE_TO_CLASS, "aim", recording("aim", logged))
    tiny.train(tmp_path, steps=1, report_to=["all", "aim"])
    assert len(logged) == 1


AWKWARD = ["norms: acceptable", "norms, acceptable", "/judges/../mine", "<lambda>", "x" * 300]


@pytest.mark.parametrize("name", ["mlflow", "dvclive", "comet_ml"])
def test_each_reward_has_a_name_that_a_strict_tracker_accepts(tmp_path, name):
    logged, rewards = [], dict.fromkeys(AWKWARD, tiny.likes_e)
    result = tiny.train(tmp_path, steps=2, reward=rewards, report_to=[recording(name, logged)()])
    assert [list(x.values()) for x in logged] == [
        list(x.values()) for x in result.report["history"]
    ]
    assert list(logged[0]) == list(logged[1]) and {"reward", "reward_norms_acceptable"} < {
        *logged[0]
    }
    for key in logged[0]:
        assert re.fullmatch(r"[/\w.\- :]{1,100}", key) and posixpath.normpath(key) == key
        assert not any(other.startswith(f"{key}/") for other in logged[0])  # a file and a folder


@pytest.mark.full
def test_several_rewards_reach_mlflows_file_store(tmp_path, monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    rewards = dict.fromkeys(AWKWARD, tiny.likes_e)
    last = tiny.train(tmp_path / "run", reward=rewards, report_to="mlflow").report["history"][-1]
    assert sorted(mlflow.last_active_run().data.metrics.values()) == sorted(last.values())


def test_the_model_card_gives_the_verdict_and_keeps_names_as_text(tmp_path):
    reward = {"`<b>x|\n": tiny.likes_e}
    result = tiny.train(tmp_path, reward=reward, trainable="lora", eval_samples=2)
    for folder, library in (("model", "transformers"), ("adapter", "peft")):
        card = ModelCard.load(tmp_path / folder / "README.md")
        assert card.data.library_name == library and card.data.base_model is None
        assert result.report["verdict"]["summary"] in card.text and "| Perplexity |" in card.text
        assert "| reward | ` <b>x  ` |" in card.text
