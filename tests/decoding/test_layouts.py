"""The extend layout and its tiled attention, against attention with one whole mask."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from normfast.decoding import attention
from normfast.decoding.cache import PAGE, PagedCache, Span
from normfast.decoding.layouts import Extend
from normfast.ops.reference import Scoring


def dense_attention(q, k, v, scoring):
    """Of one row's [H, L, D] queries."""
    k, v = (x.repeat_interleave(len(q) // len(k), 0) for x in (k, v))
    scores = q @ k.mT * scoring.scale
    if scoring.softcap:
        scores = scoring.softcap * (scores / scoring.softcap).tanh()
    behind = torch.arange(q.shape[1])[:, None] - torch.arange(q.shape[1])
    visible = (behind >= 0) & (behind < (scoring.window or q.shape[1]))
    return scores.where(visible, -torch.inf).softmax(-1) @ v


@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(1, 12)), min_size=1, max_size=4),
    st.sampled_from([None, 1, 3, 8]),
    st.sampled_from([None, 0.7]),
    st.sampled_from([2, 5, 256]),
)
def test_spans_give_the_outputs_and_gradients_of_whole_rows(rows, window, softcap, tile):
    lengths, scoring = [past + new for past, new in rows], Scoring(0.4, window, softcap)
    spans = [
        Span(row, start, end)
        for row, (past, new) in enumerate(rows)
        for start, end in ((0, past), (past, past + new))
        if end
    ]
    firsts = torch.tensor([0, *lengths[:-1]]).cumsum(0)
    q, k, v = (torch.randn(1, heads, sum(lengths), 8, requires_grad=True) for heads in (4, 2, 2))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "_TILE", tile)
        layout = Extend(firsts[:, None] + torch.arange(max(lengths)), spans)
        ours = layout.attend(None, q, k, v, scoring)[0]
    whole = zip(*(x[0].split(lengths, 1) for x in (q, k, v)), strict=True)
    expected = torch.cat([dense_attention(*row, scoring) for row in whole], 1).transpose(0, 1)
    assert layout.positions[0].tolist() == [i for length in lengths for i in range(length)]
    assert_close(ours, expected, atol=1e-5, rtol=1e-4)
    weights = torch.randn_like(ours)
    grads = (torch.autograd.grad(x, (q, k, v), weights) for x in (ours, expected))
    assert_close(*grads, atol=1e-4, rtol=1e-4)


@given(st.integers(0, 999), st.booleans())
def test_rows_keep_their_tokens_while_others_end_and_beams_change_parents(seed, static):
    torch.manual_seed(seed)
    prompts, beams = [[1, 2, 3], [4] * PAGE, [5]], 3
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("normfast.decoding.cache._SPARE_STEPS", 1)
        patch.setattr("normfast.decoding.cache._STATIC_STEPS", 1)
        cache = PagedCache(prompts, beams, 10**6, torch.device("cpu"), static=static)
        expected, rows = [list(x) for x in prompts for _ in range(beams)], torch.arange(9)
        for _ in range(4 * PAGE):
            if not static and len(rows) > beams and torch.rand(()) < 0.05:
                rows = rows[beams:]
            parents = rows - rows % beams + torch.randint(beams, rows.shape)
            tokens = torch.randint(1000, rows.shape)
            cache.follow(rows, parents)
            cache.append(rows, tokens)
            moves = zip(rows.tolist(), parents.tolist(), tokens.tolist(), strict=True)
            for row, ids in [(row, [*expected[parent], x]) for row, parent, x in moves]:
                expected[row] = ids
    for row in rows.tolist():
        assert cache.tokens[cache.table[row, : cache.lengths[row]]].tolist() == expected[row]
