import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import inf, nan
from torch.testing import assert_close

from normfast import beam_step


@given(
    beams=st.sampled_from([1, 3, 8]),
    vocab=st.sampled_from([1, 5, 256, 257, 4099]),
    count=st.sampled_from([1, 2, 16, 300]),
    normalize=st.booleans(),
    holes=st.sampled_from([0, 0.99]),
    bans=st.sampled_from([0, 2, 40]),
    transposed=st.booleans(),
)
@example(beams=2, vocab=9001, count=16, normalize=True, holes=0, bans=2, transposed=False)
def test_matches_an_fp64_topk(
    backend, dtype, beams, vocab, count, normalize, holes, bans, transposed
):
    logits = (3 * torch.randn(2, beams, vocab) - 100 * normalize).to(dtype)
    logits[..., 1:][torch.rand(2, beams, vocab - 1) < holes] = -inf
    logits = logits.mT.contiguous().mT if transposed else logits
    beam_scores, count = torch.randn(beams, 2).T, min(count, beams * vocab)
    banned, original = logits[0, 0].argsort(descending=True)[:bans], logits.clone()
    totals = logits.double().log_softmax(-1) if normalize else logits.double()
    totals = (totals + beam_scores[..., None]).index_fill(2, banned, -inf).flatten(1)

    scores, parents, tokens = beam_step(
        logits, beam_scores, count, normalize=normalize, banned=banned
    )
    places = parents * vocab + tokens
    assert_close(scores, totals.topk(count).values.float())
    assert_close(scores, totals.gather(1, places).float())
    assert all(len(set(row)) == count for row in places.tolist())
    assert tokens.min() >= 0 and tokens.max() < vocab and torch.equal(logits, original)


def test_equals_go_by_beam_and_then_token(backend):
    _, beams, tokens = beam_step(torch.zeros(1, 2, 300), torch.zeros(1, 2), 302)
    assert (beams * 300 + tokens)[0].tolist() == list(range(302))


def test_dead_beams_come_last(backend):
    logits, beam_scores = torch.randn(1, 3, 4), torch.tensor([[-inf, -1e9, 0]])
    scores, beams, _ = beam_step(logits, beam_scores, 12)
    assert beams[0].tolist() == [2] * 4 + [1] * 4 + [0] * 4 and (scores[0, 8:] == -inf).all()


def assert_refused(row, message, logits, beam_scores, **settings):
    """An error on the CPU. Elsewhere that row, and no other, has NaN scores and tokens of -1."""
    if logits.is_cpu:
        with pytest.raises(ValueError, match=message):
            beam_step(logits, beam_scores, 4, **settings)
    else:
        scores, _, tokens = beam_step(logits, beam_scores, 4, **settings)
        marked = (torch.arange(len(logits)) == row)[:, None].expand(-1, 4)
        assert torch.equal(scores.isnan(), marked) and torch.equal(tokens == -1, marked)


@pytest.mark.parametrize(("value", "cause"), [(nan, "NaN"), (inf, r"\+inf"), (-inf, "only -inf")])
def test_a_bad_beam_is_named(backend, value, cause):
    logits = torch.zeros(2, 3, 300)
    logits[1, 2] = -inf
    logits[1, 2, 299] = value
    assert_refused(1, f"row 1, beam 2 .*{cause}", logits, torch.zeros(2, 3))
    if value == -inf:
        assert beam_step(logits, torch.zeros(2, 3), 600, normalize=False)[0].eq(0).all()
    else:
        assert_refused(1, f"row 1, beam 2 .*{cause}", logits, torch.zeros(2, 3), normalize=False)
        beam_scores = torch.tensor([[0, value]])
        assert_refused(0, "row 0, beam 1 of beam_scores", torch.zeros(1, 2, 5), beam_scores)


@pytest.mark.parametrize(
    ("shape", "count", "message"),
    [
        ((2, 3), 1, r"\[B, K, V\]"),
        ((3, 2, 5), 1, "beam_scores"),
        ((2, 3, 5), 16, "at most"),
        ((2, 3, 5), 0, "at least 1"),
    ],
)
def test_a_bad_argument_is_named(shape, count, message):
    with pytest.raises(ValueError, match=message):
        beam_step(torch.zeros(shape), torch.zeros(2, 3), count)


def test_no_rows(backend):
    assert [x.shape for x in beam_step(torch.zeros(0, 2, 5), torch.zeros(0, 2), 3)] == [(0, 3)] * 3


def test_opcheck_and_compile():
    arguments = (torch.randn(2, 3, 40), torch.randn(2, 3), 6)
    torch.library.opcheck(torch.ops.normfast.beam_step.default, (*arguments, True, torch.arange(2)))
    compiled = torch.compile(beam_step, fullgraph=True, backend="aot_eager")
    assert_close(compiled(*arguments), beam_step(*arguments))
