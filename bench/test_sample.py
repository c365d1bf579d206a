"""`sample` and `filter_logits` beside transformers' warpers, and beside one read of the logits."""

from itertools import cycle

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

import normfast

SETTINGS = {
    "top-p 0.95": ({"top_p": 0.95}, TopPLogitsWarper(0.95)),
    "top-k 50": ({"top_k": 50}, TopKLogitsWarper(50)),
}


def batches(gpt2, rows):
    """Each round gets other rows, just written, as a model's head would leave them."""
    source, buffer = cycle(gpt2["logits"].split(rows)), torch.empty_like(gpt2["logits"][:rows])
    return lambda: (buffer.copy_(next(source)),)


@pytest.mark.parametrize("entry", ["normfast", "transformers", "logits.amax(-1)"])
@pytest.mark.parametrize("rows", [64, 1])
@pytest.mark.parametrize("setting", SETTINGS)
def test_sample(measure, gpt2, setting, rows, entry):
    arguments, warper = SETTINGS[setting]
    function = {
        "normfast": lambda logits: normfast.sample(logits, **arguments),
        "transformers": lambda logits: torch.multinomial(warper(None, logits).softmax(-1), 1),
        "logits.amax(-1)": lambda logits: logits.amax(-1),
    }[entry]
    rounds = 1024 if rows == 1 else 16 if entry == "transformers" else 160
    result = measure(
        f"sample, {setting}, {rows} rows", entry, function, batches(gpt2, rows), rounds
    )
    assert result.numel() == rows


@pytest.mark.parametrize("entry", ["normfast", "transformers"])
@pytest.mark.parametrize("setting", SETTINGS)
def test_filter_logits(measure, gpt2, setting, entry):
    arguments, warper = SETTINGS[setting]
    function = {
        "normfast": lambda logits: normfast.filter_logits(logits, **arguments),
        "transformers": lambda logits: warper(None, logits),
    }[entry]
    first = gpt2["logits"][:64]
    differences = function(first).isfinite() != warper(None, first).isfinite()
    assert differences.sum(-1).max() <= 8  # transformers' running sum is fp32
    measure(f"filter_logits, {setting}, 64 rows", entry, function, batches(gpt2, 64), 16)
