import mmap
from functools import partial

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import inf, nan
from torch.nn import functional
from torch.testing import assert_close

from normfast import scaled_cross_entropy


def eager(logits, targets, weights, reduction="mean", temperature=1.0):
    rows = logits.flatten(0, -2) / temperature
    losses = functional.cross_entropy(rows, targets.flatten(), reduction="none")
    losses = losses.view(targets.shape) * weights
    count = (targets != -100).sum().clamp(min=1)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / count}[reduction]


def assert_stray(loss, target):
    """An error on the CPU, and elsewhere a NaN."""
    targets = torch.tensor([0, target])
    if targets.is_cpu:
        with pytest.raises(ValueError, match=f"target {target} in row 1"):
            loss(targets)
    else:
        assert loss(targets, reduction="none").isnan().tolist() == [False, True]
        assert loss(targets).isnan()


@given(
    vocab=st.sampled_from([1, 5, 32, 1023, 1024, 1025, 3000]),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    temperature=st.sampled_from([1.0, 0.6]),
    offset=st.sampled_from([0, -100]),
    inplace=st.booleans(),
    transposed=st.booleans(),
)
@example(vocab=20_011, reduction="mean", temperature=0.6, offset=0, inplace=True, transposed=False)
def test_matches_fp64(backend, dtype, vocab, reduction, temperature, offset, inplace, transposed):
    leaf = (3 * torch.randn(2, 3, vocab) + offset).to(dtype).requires_grad_()
    targets, weights = torch.randint(vocab, (2, 3)), torch.randn(2, 3, requires_grad=True)
    targets[0, 1] = -100
    wide = [x.detach().double().requires_grad_() for x in (leaf, weights)]
    logits = leaf.permute(2, 0, 1).contiguous().permute(1, 2, 0) if transposed else leaf.clone()
    settings = {"reduction": reduction, "temperature": temperature}
    loss = scaled_cross_entropy(logits, targets, weights, inplace=inplace, **settings)
    expected = eager(wide[0], targets, wide[1], **settings)
    upstream = torch.randn(loss.shape)
    loss.backward(upstream)
    expected.backward(upstream.double())
    assert_close(loss, expected.float(), atol=2e-5, rtol=1e-5)
    assert_close(leaf.grad, wide[0].grad.to(dtype))
    assert_close(weights.grad, wide[1].grad.float())


@pytest.mark.parametrize("weights", [[1, 1, 1, 1], [2, -2, 0.5, -0.5]])
def test_rows_scaled_afterwards_and_weights_that_sum_to_zero(backend, weights):
    logits, targets = torch.randn(4, 50, requires_grad=True), torch.arange(4)
    weights, upstream = torch.tensor(weights), torch.tensor([0, 1, -2, 0.5])
    for reduction, scale in (("none", upstream), ("mean", 1)):
        ours = scaled_cross_entropy(logits, targets, weights, reduction=reduction)
        theirs = eager(logits.double(), targets, weights, reduction)
        assert_close(*(torch.autograd.grad((x * scale).sum(), logits) for x in (ours, theirs)))


def test_logits_shared_with_another_term_are_untouched(backend):
    leaf, targets, weights = torch.randn(4, 50, requires_grad=True), torch.arange(4), torch.ones(4)
    logits = leaf.clone()
    (logits.square().sum() + scaled_cross_entropy(logits, targets, weights)).backward()
    assert torch.equal(logits, leaf)
    expected = torch.autograd.grad(leaf.square().sum() + eager(leaf, targets, weights), leaf)
    assert_close(leaf.grad, expected[0])


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
def test_inplace_misuse_raises(backend, shape):
    logits = torch.randn(*shape, 50, requires_grad=True).clone()
    other = logits.square().sum()
    loss = scaled_cross_entropy(logits, torch.ones(shape).long(), torch.ones(shape), inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        (other + loss).backward()


@pytest.mark.parametrize("inplace", [False, True])
def test_offsets_beyond_32_bits(backend, inplace, device):
    vocab, stride = 1000, 2**31 + 8
    if device.type == "cpu":  # pages that are never touched cost nothing
        memory = torch.frombuffer(mmap.mmap(-1, 2 * (2 * stride + vocab)), dtype=torch.bfloat16)
    else:
        memory = torch.empty(2 * stride + vocab, dtype=torch.bfloat16)
    logits = memory.as_strided((3, vocab), (stride, 1))
    alone = logits.copy_(torch.randn(3, vocab)).contiguous()
    results = []
    for rows in (logits.requires_grad_(), alone.requires_grad_()):
        loss = scaled_cross_entropy(
            rows, torch.arange(3), torch.ones(3), reduction="none", inplace=inplace
        )
        results.append((loss, *torch.autograd.grad(loss.sum(), rows)))
    assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize("rows", [0, 3])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_nothing_to_learn_is_zero_and_attached(backend, rows, reduction):
    logits = torch.full((rows, 9), nan, requires_grad=True)
    targets, weights = torch.full((rows,), -100), torch.full((rows,), nan)
    loss = scaled_cross_entropy(logits, targets, weights, reduction=reduction).sum()
    loss.backward()
    assert loss == 0 and torch.equal(logits.grad, torch.zeros(rows, 9))


def test_masked_logits_are_fine_and_a_nan_is_not_hidden(backend):
    logits = torch.full((3, 2500), -inf)
    logits[:, -2:] = 0
    logits[1, 7], logits[2, 7] = nan, inf
    loss = scaled_cross_entropy(logits, torch.full((3,), 2499), torch.ones(3), reduction="none")
    assert_close(loss, torch.tensor([0.693147, nan, nan]), equal_nan=True)


@pytest.mark.parametrize("target", [9, -1, 2**32 + 1])
def test_a_stray_target_is_an_error(backend, target):
    loss = partial(scaled_cross_entropy, torch.zeros(2, 9), weights=torch.ones(2))
    assert_stray(loss, target)


@pytest.mark.parametrize(
    "bad",
    [
        {"reduction": "max"},
        {"temperature": 0},
        {"weights": torch.ones(3)},
        {"targets": torch.zeros(2)},
    ],
)
def test_a_bad_argument_is_named(bad):
    arguments = {"targets": torch.arange(2), "weights": torch.ones(2)} | bad
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        scaled_cross_entropy(torch.zeros(2, 9), **arguments)


@pytest.mark.parametrize("inplace", [False, True])
def test_compiles_whole(inplace):
    leaf, targets, weights = torch.randn(4, 50, requires_grad=True), torch.arange(4), torch.randn(4)
    compiled = torch.compile(scaled_cross_entropy, fullgraph=True, backend="aot_eager")
    losses = compiled(leaf * 1, targets, weights, inplace=inplace), eager(leaf, targets, weights)
    assert_close(*((loss, *torch.autograd.grad(loss, leaf)) for loss in losses))


def test_opcheck():
    arguments = (
        torch.randn(3, 40, requires_grad=True),
        torch.tensor([1, -100, 2]),
        -100,
        torch.tensor(0.9),
        False,
    )
    torch.library.opcheck(torch.ops.normfast.cross_entropy.default, arguments)
