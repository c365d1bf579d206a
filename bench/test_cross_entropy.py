"""The weighted loss, forward and backward, beside eager and compiled torch."""

from functools import partial

import pytest
import torch
from torch.nn import functional

import normfast

WEIGHTS = torch.randn(1024, generator=torch.Generator().manual_seed(0))


def eager(logits, targets, weights):
    return (functional.cross_entropy(logits, targets, reduction="none") * weights).mean()


def eager_linear(hidden, head, targets, weights):
    return eager(hidden @ head.T, targets, weights)


LOSSES = {
    "normfast": normfast.scaled_cross_entropy,
    "normfast, inplace=True": partial(normfast.scaled_cross_entropy, inplace=True),
    "eager torch": eager,
    "torch.compile": torch.compile(eager),
}
LINEAR_LOSSES = {
    "normfast": normfast.linear_scaled_cross_entropy,
    "eager torch": eager_linear,
    "torch.compile": torch.compile(eager_linear),
}


def both_passes(loss, targets):
    def run(*inputs):
        value = loss(*inputs, targets, WEIGHTS)
        value.backward()
        return value.detach()

    return run


@pytest.mark.parametrize("entry", LOSSES)
def test_cross_entropy(measure, gpt2, entry):
    logits, targets = gpt2["logits"], gpt2["targets"]
    value = measure(
        "weighted loss, 1,024 × 50,257",
        entry,
        both_passes(LOSSES[entry], targets),
        lambda: (logits.clone().requires_grad_(),),
        rounds=12,
    )
    torch.testing.assert_close(value, eager(logits, targets, WEIGHTS))


@pytest.mark.parametrize("entry", LINEAR_LOSSES)
@pytest.mark.parametrize("head", ["frozen", "trained"])
def test_linear_cross_entropy(measure, gpt2, head, entry):
    hidden, weight, targets = gpt2["hidden"], gpt2["head"], gpt2["targets"]
    value = measure(
        f"{head} head and loss, 1,024 × 768 × 50,257",
        entry,
        both_passes(LINEAR_LOSSES[entry], targets),
        lambda: (
            hidden.detach().requires_grad_(),
            weight.detach().requires_grad_(head == "trained"),
        ),
        rounds=4,
    )
    torch.testing.assert_close(value, eager(gpt2["logits"], targets, WEIGHTS), atol=1e-4, rtol=0)
