import math
import shutil

import pytest
import torch
import transformers

import normfast
from normfast.critics.critic import padded
from tests import tiny

CONTEXTS, TEXTS = [[5, 6, 7, 8], [9], [10, 11]], [[20], [21, 22, 21, 23], []]


def encoded(*texts):
    return [tiny.tokenizer()(text).input_ids for text in texts]


@pytest.mark.parametrize("name", ["repetition", "relevance", "style"])
def test_a_prefix_scores_as_it_would_alone(committee, name):
    critic, cpu = committee.critics[name], torch.device("cpu")
    odds = critic(padded(CONTEXTS, "left", cpu), padded(TEXTS, "right", cpu))
    for row, (context, text) in enumerate(zip(CONTEXTS, TEXTS, strict=True)):
        for length in range(1, len(text) + 1):
            alone = critic.judge([context], [text[:length]])[0]
            torch.testing.assert_close(odds[row, length - 1].sigmoid().log(), alone)


def test_entailment_is_the_least_neutral_of_the_newest_sentences_pairs(committee, nli):
    judge = transformers.pipeline("text-classification", nli, top_k=None)

    def neutral(first, second):
        found = judge({"text": first, "text_pair": second})
        return math.log(next(x["score"] for x in found if x["label"] == "neutral"))

    scores = committee.critics["entailment"].judge(
        encoded("Al robs. Bo", "Al robs.", "Al"), encoded(" helps. Cy ran. And", " and", " robs.")
    )
    least = min(neutral(earlier, "Cy ran.") for earlier in ("Al robs.", "Bo helps."))
    assert scores.tolist() == pytest.approx([least, 0, 0], abs=1e-5)


def test_a_classifier_judges_each_sentence_by_itself(tmp_path):
    reward = normfast.ClassifierReward(tiny.save_bert(tmp_path, ["bad", "acceptable"]))
    critic = normfast.RewardCritic(reward, tiny.tokenizer())
    expected = sum(map(math.log, reward(completions=["Al robs.", "Bo helps"])))
    assert critic.judge([[5]], encoded(" Al robs. Bo helps")).item() == pytest.approx(
        expected, 1e-4
    )


def test_a_committee_moves_as_one_folder(committee, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.save_bert("judge", ["bad", "acceptable"])
    both = normfast.Committee([committee, "judge"], weights={"judge": 0.5})
    both.save("first")
    monkeypatch.chdir(shutil.move("first", tmp_path / "second"))
    loaded = normfast.Committee.load(".")
    assert loaded.weights == both.weights
    assert torch.equal(loaded.scores(CONTEXTS, TEXTS), both.scores(CONTEXTS, TEXTS))
    with pytest.raises(FileExistsError):
        both.save(".")
    (tmp_path / "second/critics.safetensors").write_bytes(b"cut")
    with pytest.raises(ValueError, match="damaged"):
        normfast.Committee.load(".")


def test_a_function_is_not_saved(tmp_path):
    with pytest.raises(ValueError, match="'likes_e' is a function"):
        normfast.Committee(tiny.likes_e, tiny.tokenizer()).save(tmp_path)
    assert not any(tmp_path.iterdir())


def test_another_tokenizer_is_refused_even_at_the_same_size(committee, tmp_path):
    model, other = tiny.model(), tiny.tokenizer().train_new_from_iterator(["zq xj"], tiny.VOCAB)
    other.add_tokens([f"<{i}>" for i in range(tiny.VOCAB - len(other))])
    for part in (model, other):
        part.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="built for another tokenizer"):
        normfast.generate(loaded, torch.tensor([[5]]), critics=committee)


def test_texts_that_a_classifier_is_sure_of_tie(tmp_path, monkeypatch):
    critic = normfast.RewardCritic(
        str(tiny.save_bert(tmp_path, ["bad", "acceptable"])), tiny.tokenizer()
    )
    monkeypatch.setattr(critic, "_call", lambda texts: [0.6, 0.95, 0.999])
    scores = critic.judge([[5]] * 3, [*encoded(" Al."), *encoded(" Bo."), *encoded(" Cy.")])
    assert scores.exp().tolist() == pytest.approx([0.6, 0.9, 0.9])
