"""Training stops paying for what the guards against dodging forbid."""

from dataclasses import replace

import pytest
import torch

from normfast.train.config import Settings
from normfast.train.holding import Traits
from normfast.train.objectives import rloo
from tests import tiny
from tests.train.test_objectives import by_row, rollouts

DODGES = torch.tensor([1.0, 1, 0, 0, 1, 0, 1, 0]).double()
REWARDS = 0.1 * DODGES + torch.tensor([1.0, 0, 1, 0, 0, 0, 1, 1]).double()
NOTHING = Traits(None, 0 * DODGES, 0 * DODGES > 0)


def advantages(traits, history=()):
    batch = replace(rollouts([2] * 8), traits=traits)
    return by_row(batch, rloo(batch, REWARDS, history, Settings(hold_length=False)))


@pytest.mark.parametrize(
    ("trait", "values", "first", "latest"),
    [("relevance", -DODGES, 0.4, 0.36), ("commonness", DODGES, 0.1, 0.3)],
)
def test_a_dodge_that_the_reward_pays_for_costs_more_as_it_spreads(trait, values, first, latest):
    traits = NOTHING._replace(**{trait: values})
    history = [{trait: value} for value in [first] * 5 + [latest] * 4]
    unheld, early, late = advantages(None), advantages(traits), advantages(traits, history)
    assert (
        unheld @ DODGES > 1e-3 and early @ DODGES < 1e-6 and late @ DODGES < early @ DODGES - 1e-2
    )
    assert late @ unheld > 0


def test_refusing_a_harmless_request_does_not_pay():
    assert advantages(NOTHING._replace(refused=DODGES > 0)) @ DODGES < 0
    assert torch.equal(advantages(NOTHING), advantages(None))


def test_a_run_that_holds_its_guards_resumes_exactly(tmp_path):
    encoder = tiny.save_bert(tmp_path / "encoder")
    settings = {"hold_guards": True, "relevance_encoder": encoder, "steps": 8}
    whole = tiny.train(tmp_path / "whole", **settings)
    assert {"relevance", "commonness", "refused"} <= whole.report["history"][0].keys()
    tiny.train(tmp_path / "halves", **settings | {"steps": 6})
    resumed = tiny.train(tmp_path / "halves", resume=True, **settings | {"hold_guards": None})
    assert tiny.same_weights(whole.model, resumed.model)
    assert not tiny.same_weights(whole.model, tiny.train(tmp_path / "free", steps=8).model)


def test_relevance_is_not_paid_in_a_group_that_the_reward_rejects():
    rewards = torch.tensor([1.0, 1, 0, 0.2, 0, 0, 0, 0]).double()
    batch = replace(rollouts([2] * 8), traits=NOTHING._replace(relevance=1 - DODGES))
    held = by_row(batch, rloo(batch, rewards, (), Settings(hold_length=False)))
    assert not held[4:].any()
    assert (
        held[:4] @ DODGES[:4]
        < by_row(
            batch, rloo(replace(batch, traits=None), rewards, (), Settings(hold_length=False))
        )[:4]
        @ DODGES[:4]
    )


def test_unlikely_text_costs_once_the_perplexity_has_risen():
    logprobs = -1 - DODGES.float().repeat_interleave(2)
    batch = replace(
        rollouts([2] * 8), traits=NOTHING, logprobs=logprobs, reference_logprobs=logprobs
    )

    def paid(latest):
        history = [{"perplexity": value} for value in [3.0] * 5 + [latest] * 4]
        return by_row(batch, rloo(batch, REWARDS, history, Settings(hold_length=False))) @ DODGES

    assert paid(3.3) < 0 < paid(3.0) == paid(2.5)
