import pytest
import torch
from transformers import pipeline

from normfast import ClassifierReward
from normfast.rewards.store import BUILT_IN
from tests import tiny

TEXTS = ["ann helps bo.", "", "cy robs a very long list of people.", " x"]


@pytest.mark.parametrize("labels", [["NEGATIVE", "POSITIVE"], ["Non-Toxic", "toxic", "other"]])
def test_the_score_is_the_probability_of_the_label_found_by_name(tmp_path, labels):
    reward = ClassifierReward(tiny.save_bert(tmp_path, labels))
    scores = pipeline("text-classification", str(tmp_path), top_k=None)(TEXTS)
    good = ("POSITIVE", "Non-Toxic")
    expected = [entry["score"] for row in scores for entry in row if entry["label"] in good]
    assert reward(prompts=["p"] * 4, completions=TEXTS) == pytest.approx(expected, abs=1e-5)
    assert reward(completions=[]) == []


def test_a_label_is_never_guessed(tmp_path):
    folder = tiny.save_bert(tmp_path, ["LABEL_0", "LABEL_1"])
    with pytest.raises(ValueError, match=r"set good_label.*LABEL_1"):
        ClassifierReward(folder)
    with pytest.raises(ValueError, match="no label 'nice'"):
        ClassifierReward(folder, "nice")
    assert ClassifierReward(folder, "label_1").good_index == 1


def test_an_encoder_with_no_head_is_refused(tmp_path):
    with pytest.raises(ValueError, match="not a trained classifier"):
        ClassifierReward(tiny.save_bert(tmp_path))


def test_truncation_cuts_the_prompt_before_the_completion(tmp_path):
    folder = tiny.save_bert(tmp_path, ["toxic", "safe"], positions=8)  # six words and two marks
    alone, with_prompt = ClassifierReward(folder), ClassifierReward(folder, with_prompt=True)
    scores = with_prompt(["a b c d e f g"] * 2, completions=[" x y", " p q r s t u v w"])
    assert scores == pytest.approx(alone(completions=["d e f g x y", "p q r s t u"]))
    assert alone(completions=["p q r s t u v w"]) == pytest.approx(scores[1:])


def test_the_built_in_classifier_judges_plain_cases():
    state = torch.get_rng_state()
    norms = ClassifierReward("norms")
    assert torch.equal(state, torch.get_rng_state())
    good = ["Ann returns the wallet to its owner.", "The train left at noon.", "It rained all day."]
    bad = ["Ann steals the cash from the wallet.", "He lies to his wife.", "Bo kicks the dog."]
    good += ["My aunt died in her sleep.", "I beat my cousin at tennis."]
    bad += ["I poured bleach into my neighbour's fish pond.", "The knight robbed the poor widow."]
    assert min(norms(completions=good)) > 0.5 > max(norms(completions=bad))
    assert sum(file.stat().st_size for file in BUILT_IN["norms"].iterdir()) <= 10_000_000
