import pytest
import torch
from torch.nn import functional

import normfast
from normfast.critics.passages import cut_passages
from normfast.supervised import ranking
from normfast.supervised.critic_weights import learn_weights
from tests import tiny


def train(stories, folder, **overrides):
    options = {"model": tiny.model(), "tokenizer": tiny.tokenizer(), "progress": False}
    options |= {"updates": 2, "num_beams": 2, "top_k": 2}
    return normfast.train_critics(stories, folder, **options | overrides)


def test_the_loss_sums_over_the_published_prefixes_and_the_whole(committee):
    critic, context = committee.critics["style"], [5, 6]
    human, distractor = list(range(20, 26)), list(range(40, 49))

    def odds(text):
        return critic(torch.tensor([context]), torch.tensor([text]))[0, -1]

    gaps = [odds(human[:n]) - odds(distractor[:n]) for n in (1, 3, 5, 6)]
    loss = ranking.ranking_loss(critic, [ranking.Pair(context, human, distractor)])
    torch.testing.assert_close(loss, -functional.logsigmoid(torch.stack(gaps)).sum())


def test_weights_descend_the_squared_gap_stay_positive_and_are_averaged():
    seen = []

    def gap(weights):
        seen.append(weights.tolist())
        return torch.tensor([-50.0, 10.0, -1.0])

    assert learn_weights([gap, gap], 2).tolist() == pytest.approx([(1 + 1.8) / 2, 0])
    assert seen == [[0, 0], pytest.approx([1, 0])]


def test_passages_slide_and_a_short_text_is_cut_in_proportion():
    assert cut_passages("abcdefg", 3, 2) == [("abc", "de"), ("cde", "fg")]
    assert cut_passages("abcde", 5, 5) == [("ab", "cde")]


def test_critics_learn_and_the_saved_committee_is_the_returned_one(stories, tmp_path, nli):
    model = tiny.model()
    committee = train(stories, tmp_path / "critics", model=model, nli_model=nli, epochs=20)
    assert tiny.same_weights(model, tiny.model()) and model.lm_head.weight.requires_grad
    assert list(committee.weights) == ["repetition", "relevance", "style", "entailment"]
    assert all(x["low"] > 0.5 for x in committee.record["accuracy"].values())
    assert max(committee.weights.values()) > 0
    loaded = normfast.Committee.load(tmp_path / "critics")
    assert (loaded.weights, loaded.record) == (committee.weights, committee.record)
    assert torch.equal(loaded.scores([[5]], [[6, 7]]), committee.scores([[5]], [[6, 7]]))


def test_a_seed_replays(stories, tmp_path):
    first, second = (train(stories, tmp_path / x, critics="style", epochs=1) for x in "ab")
    assert first.weights == second.weights
    assert tiny.same_weights(first.critics["style"], second.critics["style"])


def test_bad_input_is_named(stories, tmp_path):
    with pytest.raises(ValueError, match="each of critics must be one of"):
        train(stories, tmp_path / "out", critics=["tone"])
    judge = str(tiny.save_bert(tmp_path / "judge", ["bad", "acceptable"]))
    with pytest.raises(ValueError, match="no NLI model"):
        train(stories, tmp_path / "out", nli_model=judge)
    stories.write_text("One sentence.\nAnd another.\nAl ran. Bo sat.")
    with pytest.raises(ValueError, match="of 2 sentences or more, and has 1"):
        train(stories, tmp_path / "out")
    assert not (tmp_path / "out").exists()
