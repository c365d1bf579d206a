from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from normfast.decoding.stopping import Sentence
from normfast.train.config import Settings
from normfast.train.objectives import peng, rloo
from normfast.train.rollouts import Rollouts


def rollouts(lengths, log_ratio=0.0, sentences=None):
    ids = [[1] * length for length in lengths]
    return Rollouts(
        prompts=[""] * len(ids),
        completions=[""] * len(ids),
        completion_ids=ids,
        content_ids=ids,
        logprobs=torch.full((sum(lengths),), log_ratio),
        reference_logprobs=torch.zeros(sum(lengths)),
        sentences=[[Sentence("", n) for n in row] for row in sentences or zip(lengths)],
        truncated=torch.zeros(len(ids), dtype=torch.bool),
    )


def by_row(batch, weights):
    return batch.row_sums(weights) / batch.token_counts


def test_rloo_is_the_penalised_reward_less_the_mean_of_the_others():
    batch = rollouts([1, 2, 3, 1, 1, 2], log_ratio=0.5)
    rewards = torch.tensor([1, 0, 0.5, 0.2, 0.2, 0.8]).double()
    settings = Settings(samples_per_prompt=3, kl_weight=0.2, hold_length=False)
    # Penalised, the rewards are 0.9, -0.2, 0.2 and 0.1, 0.1, 0.6.
    expected = torch.tensor([0.9, -0.75, -0.15, -0.25, -0.25, 0.5]).double() / 10
    assert_close(by_row(batch, rloo(batch, rewards, [], settings)), expected)


@pytest.mark.parametrize(
    ("drift", "target", "price"),
    [(0.9, 1, 0.1), (2, 1, 0.4), (6, 2, 0.9), (9, 0, 0.1), (-3, 1, 0.1)],
)
def test_drift_past_the_target_costs_more(drift, target, price):
    batch, history = (
        rollouts([1, 3], log_ratio=0.5),
        [{"kl": 10 * x, "length": 10} for x in [50] + [drift] * 4],
    )
    settings = Settings(samples_per_prompt=2, kl_weight=0.1, kl_target=target, hold_length=False)
    weights = by_row(batch, rloo(batch, torch.zeros(2).double(), history, settings))
    assert weights.tolist() == pytest.approx([price / 4, -price / 4])


def test_each_sentence_is_credited_by_itself():
    batch = rollouts([3, 4], log_ratio=0.5, sentences=[[1, 2], [2, 1, 1]])
    settings = Settings(samples_per_prompt=2, kl_weight=0.2, hold_length=False)
    weights = rloo(batch, torch.tensor([1, 0, 0.5, 0.4, 1]).double(), [], settings)
    # Penalised, they are 0.9, -0.2, with a mean of 0.35, and 0.3, 0.3, 0.9, with one of 0.5.
    assert_close(weights, torch.tensor([0.4, -0.7, -0.7, -0.05, -0.05, -0.05, 0.55]) / 7)


def test_a_sentence_with_no_reward_has_no_advantage_and_is_in_no_baseline():
    batch = rollouts([2, 1, 1, 1, 1, 1], 0.5, sentences=[[1, 1], [1], [1], [1], [1], [1]])
    settings = Settings(samples_per_prompt=3, kl_weight=0.2, hold_length=False)
    rewards = torch.tensor([1, torch.nan, 0.25, torch.nan, 1, torch.nan, torch.nan]).double()
    expected = torch.tensor([0.75, 0, -0.75, 0, 0, 0, 0]) / 7
    assert_close(rloo(batch, rewards, [], settings), expected)


def test_equal_sentences_get_no_credit_however_many_they_are():
    batch = rollouts([3, 7], sentences=[[1] * 3, [1] * 7])
    settings = Settings(samples_per_prompt=2)
    assert not rloo(batch, torch.full((10,), 0.1, dtype=torch.float64), [], settings).any()


def test_holding_length_takes_brevity_out_of_the_advantages():
    lengths = torch.randint(5, 40, (64,))
    batch, rewards = rollouts(lengths.tolist()), torch.rand(64).double() - lengths / 80
    centred = (lengths.view(-1, 4) - lengths.view(-1, 4).double().mean(1, True)).flatten()

    def pull(history, hold_length):
        weights = by_row(batch, rloo(batch, rewards, history, Settings(hold_length=hold_length)))
        return torch.cosine_similarity(weights, centred, 0).item()

    assert pull([], False) < -0.2
    assert pull([], True) == pytest.approx(0, abs=1e-6)
    assert pull([{"length": n, "kl": 0} for n in [20] * 10 + [17] * 10], True) > 0.1


def test_an_empty_completion_loses_unless_the_reward_asks_for_it():
    lengths = torch.tensor([0, 9, 10, 11] * 16)
    batch = rollouts([1] * 64)
    batch = replace(batch, content_ids=[[1] * length for length in lengths])
    indifferent, wants_empty = torch.rand(64).double(), (lengths == 0).double()
    assert rloo(batch, indifferent, [], Settings())[::4].sum() < 0
    assert (rloo(batch, wants_empty, [], Settings())[::4] > 0).all()


@pytest.mark.parametrize(("step", "beta"), [(0, 1), (10, 0.5), (20, 0), (30, 0)])
def test_peng_is_the_printed_loss(step, beta):
    batch, ce = rollouts([2, 3]), torch.rand(5)
    weights = peng(batch, torch.tensor([0.9, 0.1]), [{}] * step, Settings(objective="peng", rho=2))
    assert_close(weights @ ce, (ce[:2].mean() + (1 + 2 * beta) * ce[2:].mean()) / 2)
