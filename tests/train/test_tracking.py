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


def test_the_model_card_gives_the_verdict_and_keeps_names_as_text(tmp_path):
    reward = {"`<b>x|\n": tiny.likes_e}
    result = tiny.train(tmp_path, reward=reward, trainable="lora", eval_samples=2)
    for folder, library in (("model", "transformers"), ("adapter", "peft")):
        card = ModelCard.load(tmp_path / folder / "README.md")
        assert card.data.library_name == library and card.data.base_model is None
        assert result.report["verdict"]["summary"] in card.text and "| Perplexity |" in card.text
        assert "| reward | ` <b>x  ` |" in card.text
