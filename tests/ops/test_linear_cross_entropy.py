from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch.testing import assert_close

from normfast import linear_scaled_cross_entropy
from tests.ops.test_cross_entropy import assert_stray, eager


def fused(hidden, head, bias, weights, targets, **settings):
    return linear_scaled_cross_entropy(hidden, head, targets, weights, bias=bias, **settings)


def unfused(hidden, head, bias, weights, targets, **settings):
    return eager(functional.linear(hidden, head, bias), targets, weights, **settings)


def problem(rows=(2, 35), width=24, vocab=301):
    tensors = torch.randn(*rows, width), torch.randn(vocab, width) / 4, torch.randn(vocab)
    return [*tensors, torch.randn(rows)], torch.randint(vocab, rows)


def passes(loss, tensors, targets, learned=(True,) * 4, upstream=None, **settings):
    """The loss, and the gradient of each learned tensor."""
    leaves = [
        None if x is None else x.detach().requires_grad_(wanted)
        for x, wanted in zip(tensors, learned, strict=True)
    ]
    value = loss(*leaves, targets, **settings)
    if value.requires_grad:
        value.backward(upstream)
    return [value, *(x.grad for x in leaves if x is not None and x.requires_grad)]


@given(
    reduction=st.sampled_from(["mean", "sum", "none"]),
    learned=st.tuples(*[st.booleans()] * 4),
    bias=st.booleans(),
    chunk_size=st.sampled_from([None, 1, 16]),
    temperature=st.sampled_from([1.0, 1.5]),
)
def test_matches_fp64(backend, reduction, learned, bias, chunk_size, temperature):
    tensors, targets = problem()
    tensors[2] = tensors[2] if bias else None
    tensors[3][1, :9], targets[0, 5:9] = 0, -100
    upstream = torch.randn(targets.shape if reduction == "none" else ())
    shared = {"reduction": reduction, "temperature": temperature}
    ours = passes(fused, tensors, targets, learned, upstream, chunk_size=chunk_size, **shared)
    wide = [None if x is None else x.double() for x in tensors]
    theirs = passes(unfused, wide, targets, learned, upstream.double(), **shared)
    assert_close(ours, theirs, check_dtype=False, atol=5e-5, rtol=1e-5)


@pytest.mark.parametrize("rows", [0, 3])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_nothing_to_learn_is_zero_and_attached(backend, rows, reduction):
    tensors, targets = problem((rows,))
    tensors[0].fill_(torch.nan)
    upstream = torch.ones(rows if reduction == "none" else ())
    results = passes(fused, tensors, targets.fill_(-100), upstream=upstream, reduction=reduction)
    assert len(results) == 5 and not any(result.any() for result in results)


@pytest.mark.parametrize("bias", [False, True])
def test_autocast_matches_eager(backend, bias, device):
    tensors, targets = problem()
    tensors[2] = tensors[2] if bias else None
    ours, theirs = (
        passes(torch.autocast(device.type, torch.bfloat16)(loss), tensors, targets)
        for loss in (fused, unfused)
    )
    for a, b in zip(ours, theirs, strict=True):
        assert a.dtype == torch.float32 and (a - b).norm() < 0.01 * b.norm()


def test_bf16_error_does_not_grow_with_the_chunks(backend, scaled):
    rows = scaled(8192, 256)
    tensors, targets = problem((rows,), 16, 64)
    tensors = [x.bfloat16() for x in tensors]
    exact = passes(unfused, [x.double() for x in tensors], targets)
    one, many = (passes(fused, tensors, targets, chunk_size=size) for size in (rows, rows // 256))
    for truth, a, b in zip(exact, one, many, strict=True):
        assert (b - truth).norm() <= 1.25 * (a - truth).norm() + 1e-6 * truth.norm()


@pytest.mark.parametrize("target", [301, -1, 2**32 + 1])
def test_a_stray_target_is_an_error(backend, target):
    tensors, _ = problem((2,))
    assert_stray(partial(fused, *tensors), target)


def test_mismatched_tensors_are_named():
    (hidden, head, bias, weights), targets = problem()
    with pytest.raises(ValueError, match=r"\[V, H\]"):
        fused(hidden, head.T, bias, weights, targets)
    with pytest.raises(ValueError, match=r"head_weight must be torch\.float32"):
        fused(hidden, head.half(), bias, weights, targets)
    with pytest.raises(ValueError, match="bias must have shape"):
        fused(hidden, head, bias[1:], weights, targets)


def test_fused_and_unfused_training_curves_agree():
    (hidden, head, bias, weights), targets = problem()
    curves = []
    for loss in (fused, unfused):
        learned = [head.clone().requires_grad_(), bias.clone().requires_grad_()]
        optimizer = torch.optim.SGD(learned, 0.5)
        curve = []
        for _ in range(20):
            optimizer.zero_grad()
            curve.append(loss(hidden, *learned, weights.abs(), targets))
            curve[-1].backward()
            optimizer.step()
        curves.append(curve)
    assert_close(*curves)
    assert curves[0][-1] < 0.8 * curves[0][0]


def test_compiles_whole():
    tensors, targets = problem()
    compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")
    assert_close(passes(compiled, tensors, targets), passes(unfused, tensors, targets))


def test_opcheck():
    (hidden, head, bias, weights), targets = problem((5,))
    learned = [x.requires_grad_() for x in (hidden, head, bias)]
    arguments = (
        *learned,
        targets,
        weights,
        None,
        torch.tensor(1.0),
        -100,
        [0, 0, 1],
        2,
        True,
        [True] * 3 + [False],
    )
    torch.library.opcheck(torch.ops.normfast.linear_cross_entropy.default, arguments)
