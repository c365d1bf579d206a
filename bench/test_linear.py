"""The native matrix product, beside torch's, on GPT-2's head."""

import pytest
import torch
from torch.nn import functional

from normfast.ops import backend


@pytest.mark.parametrize("entry", ["normfast", "torch"])
@pytest.mark.parametrize("rows", [1, 8, 64, 1024])
def test_linear(measure, gpt2, rows, entry):
    linear = (
        backend.select(torch.device("cpu")).linear if entry == "normfast" else functional.linear
    )
    inputs = (gpt2["hidden"][:rows], gpt2["head"], None)
    logits = measure(f"head's product, {rows} rows", entry, linear, lambda: inputs, rounds=10)
    torch.testing.assert_close(logits, gpt2["logits"][:rows], atol=1e-3, rtol=1e-4)
