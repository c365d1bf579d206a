"""Where Triton's top-p works in fp64."""

import os

import numpy as np
import pytest
import torch

import normfast


def test_top_p_takes_its_fp64_exponentials_in_one_pass(backend, dtype, monkeypatch):
    if backend != "triton" or not os.environ.get("TRITON_INTERPRET"):
        pytest.skip("Triton's interpreter counts them")
    from triton.runtime.interpreter import InterpreterBuilder

    exp2, passes = InterpreterBuilder.create_exp2, []

    def counting(builder, x):
        passes.append(x.data.dtype == np.float64 and x.data.size > 1)
        return exp2(builder, x)

    monkeypatch.setattr(InterpreterBuilder, "create_exp2", counting)
    normfast.filter_logits((3 * torch.randn(1, 600)).to(dtype), top_p=0.9)
    assert sum(passes) == 1


@pytest.mark.parametrize(("shift", "kept"), [(-1e-12, 2), (1e-12, 3)])
def test_a_top_p_that_fp32_cannot_settle_is_exact(backend, dtype, shift, kept):
    logits = torch.tensor([[2.0, 1.25, 0.5, -1.0]], dtype=dtype)
    top_p = logits.double().softmax(-1)[0, :2].sum().item() + shift
    assert normfast.filter_logits(logits, top_p=top_p).isfinite().sum() == kept
