"""Each back end against the reference, on any shape, layout, dtype and mix of settings."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import normfast
from normfast.ops.backend import select
from normfast.ops.filters import make_filters
from normfast.ops.library import FLOATS, MAX_VOCAB
from normfast.ops.reference import Reference

REFERENCE = Reference()


@pytest.fixture
def kernels(backend, device):
    if backend == "reference":
        pytest.skip("it is the oracle here")
    return select(device)


@st.composite
def views(draw, rows=st.integers(1, 9)):  # noqa: B008
    """Logits inside a storage that ends where they do, and has NaNs wherever they are not."""
    torch.manual_seed(draw(st.integers(0, 2**31)))
    shape = draw(rows), draw(st.integers(1, 40) | st.integers(200, 3000))
    gap, pad, offset = draw(st.integers(1, 3)), draw(st.integers(0, 5)), draw(st.integers(0, 17))
    by_row, by_column = (shape[1] * gap + pad, gap), (gap, shape[0] * gap + pad)
    strides = draw(st.sampled_from([by_row, by_column, (0, gap), (gap, 0)]))
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    storage = torch.full((last + 1,), torch.nan, dtype=draw(st.sampled_from(FLOATS)))
    places = torch.arange(last + 1).as_strided(shape, strides, offset).unique()
    values = torch.randn(places.shape) * draw(st.sampled_from([1e-3, 1, 5, 300]))
    storage[places] = (values + draw(st.sampled_from([0, 40, -2000]))).to(storage.dtype)
    return storage.as_strided(shape, strides, offset)


def any_settings(logits):
    """For each row. The fractions are such that no run of equal logits adds up to one."""
    rows, vocab = logits.shape
    choices = {
        "temperature": [1.0, 0.0, 0.05, 0.7, 40.0],
        "top_k": [0, 0, 1, 3, 64, vocab - 1, vocab, 2**40],
        "top_p": [1.0, 1.0, 0.0, 0.1234567, 0.9012345],
        "min_p": [0.0, 0.0, 0.0123, 1.0],
    }
    return {k: torch.tensor(v)[torch.randint(len(v), (rows,))] for k, v in choices.items()}


@given(logits=views(), at_least=st.sampled_from([1, 2, 100]), step=st.integers(0, 2**63 - 1))
def test_sampling(kernels, logits, at_least, step):
    filters = make_filters(logits, *any_settings(logits).values())
    seeds = torch.randint(-(2**63), 2**63 - 1, logits.shape[:1])
    ours, expected = (
        (x.filter_logits(logits, filters, at_least), x.sample(logits, filters, seeds, step, True))
        for x in (kernels, REFERENCE)
    )
    assert_close(ours[0], expected[0])
    assert_close(ours[1], expected[1], atol=1e-4, rtol=1e-4)


@given(logits=views(st.just(6)), beams=st.sampled_from([1, 2, 6]), normalize=st.booleans())
def test_beam_step(kernels, logits, beams, normalize):
    logits = logits.unflatten(0, (-1, beams))
    scores, vocab = torch.randn(logits.shape[:2]), logits.shape[2]
    count, bans = min(beams * vocab, int(torch.randint(1, 40, ()))), int(torch.randint(30, ()))
    banned = torch.randint(-2, vocab + 2, (bans,))
    totals = logits.double().log_softmax(-1) if normalize else logits.double().clone()
    totals[..., banned[(banned >= 0) & (banned < vocab)]] = -torch.inf
    totals = (totals + scores[..., None]).flatten(1).float()
    best, parents, tokens = kernels.beam_step(logits, scores, count, normalize, banned)
    places = parents * vocab + tokens
    for expected in (totals.topk(count).values, totals.gather(1, places)):
        assert_close(best, expected, atol=1e-3, rtol=1e-5)
    assert all(len(set(row)) == count for row in places.tolist())


@given(logits=views(), temperature=st.sampled_from([1.0, 0.3, 9.0]))
def test_loss(kernels, logits, temperature):
    targets = torch.randint(logits.shape[1], logits.shape[:1])
    targets[torch.rand(len(logits)) < 0.2] = -100
    weights, exact = torch.randn(len(logits)), logits.double().requires_grad_()
    ours = normfast.scaled_cross_entropy(
        logits.requires_grad_(), targets, weights, temperature=temperature, reduction="none"
    )
    losses = torch.nn.functional.cross_entropy(exact / temperature, targets, reduction="none")
    assert_close(ours, (losses * weights).float(), atol=1e-4, rtol=1e-4)
    (grad,), (expected,) = map(
        torch.autograd.grad, (ours.sum(), losses @ weights.double()), (logits, exact)
    )
    assert_close(grad.double(), expected, atol=1e-4, rtol=2 * torch.finfo(logits.dtype).eps + 1e-4)


def test_a_vocabulary_past_the_limit_is_refused_before_any_work():
    logits, one = torch.zeros(1, 1).expand(1, MAX_VOCAB + 1), torch.ones(1)
    for call in (
        lambda: normfast.sample(logits),
        lambda: normfast.filter_logits(logits),
        lambda: normfast.beam_step(logits[None], one[None], 1),
        lambda: normfast.scaled_cross_entropy(logits, one.long(), one),
        lambda: normfast.linear_scaled_cross_entropy(one[None], logits.T, one.long(), one),
    ):
        with pytest.raises(ValueError, match=f"between 1 and {MAX_VOCAB} tokens"):
            call()
