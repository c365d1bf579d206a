import math

import pandas as pd
import pytest
import torch

import normfast
from normfast.generation import summary
from tests import tiny


def summarize(documents=("Ann finds a wallet. She keeps it.",), model=None, **overrides):
    options = {"tokenizer": tiny.tokenizer(), "nli_model": None, "progress": False}
    options |= {"candidates": 4, "max_new_tokens": 6}
    return normfast.summarize(documents, model=model or tiny.model("bart"), **options | overrides)


@pytest.fixture
def flow(stories, tmp_path):
    encoder = str(tiny.save_bert(tmp_path / "encoder"))
    found = normfast.train_flow_critic(stories, tmp_path / "flow", encoder=encoder, max_pairs=40)
    assert found["pairs"] == 16 * 3 * 2
    return tmp_path / "flow"


@pytest.mark.parametrize("architecture", ["bart", "t5"])
@pytest.mark.parametrize("propose", ["beams", "sampling"])
def test_with_no_critic_the_likeliest_candidate_wins(architecture, propose):
    (result,) = summarize(model=tiny.model(architecture), propose=propose)
    scores = [x["logprob"] for x in result["candidates"] if x["text"]]
    assert scores == sorted(scores, reverse=True) and result["summary"] == result["likeliest"]
    assert summarize(model=tiny.model(architecture), propose=propose) == [result]


def test_a_seed_serves_transformers_loop_and_leaves_torchs_generator_alone():
    model, state = tiny.model("bart"), torch.get_rng_state()
    model.generation_config.low_memory = True
    with pytest.warns(normfast.FallbackWarning):
        first, again, other = (
            summarize(model=model, propose="sampling", seed=seed) for seed in (1, 1, 2)
        )
    assert first == again != other and torch.equal(torch.get_rng_state(), state)


def test_a_candidates_logprob_is_the_models_own():
    model, ids = tiny.model("bart"), torch.tensor([tiny.tokenizer()("Hi").input_ids])
    labels = model.generate(ids, max_new_tokens=6)[:, 1:].contiguous()
    (result,) = summarize(["Hi"], model, candidates=1)
    expected = -model(ids, labels=labels).loss.item()
    assert result["candidates"][0]["logprob"] == pytest.approx(expected, abs=1e-4)


def test_the_critics_choose_among_the_candidates(flow, nli, monkeypatch):
    proposed = {"Al ran. Bo sat. Cy hid.": -1.0, "Al robs.": -1.5, "": -0.1}
    monkeypatch.setattr(summary._Proposer, "__call__", lambda *_, **__: proposed)
    (result,) = summarize(flow=flow, nli_model=nli, flow_weight=3, entailment_weight=2)
    rows = {x["text"]: x for x in result["candidates"]}
    adjacent = normfast.ClassifierReward(flow)(
        ["Al ran.", "Bo sat."], completions=["Bo sat.", "Cy hid."]
    )
    assert rows["Al ran. Bo sat. Cy hid."]["flow"] == pytest.approx(
        sum(map(math.log, adjacent)) / 2
    )
    assert rows["Al robs."]["flow"] == math.log(0.5)
    for row in rows.values():
        assert row["score"] == pytest.approx(
            row["logprob"] + 3 * row["flow"] + 2 * row["entailment"]
        )
    assert result["summary"] == max(filter(None, rows), key=lambda text: rows[text]["score"])


def test_a_long_document_is_cut_with_a_warning():
    with pytest.warns(UserWarning, match="only the first 128"):
        assert summarize(["word " * 200])[0]["candidates"]


def test_bad_input_is_named(tmp_path):
    with pytest.raises(ValueError, match="no encoder-decoder"):
        summarize(model=tiny.model())
    with pytest.raises(ValueError, match=r"documents\[1\].* is empty"):
        summarize(["Hi", " "])
    with pytest.raises(ValueError, match="does not judge pairs"):
        summarize(flow=tiny.save_bert(tmp_path, ["bad", "acceptable"]))


def test_a_tables_documents_are_its_text_and_not_its_prompt():
    table = pd.DataFrame({"prompt": ["Summarise this"], "text": ["Ann finds a wallet."]})
    assert summarize(table) == summarize(["Ann finds a wallet."])
