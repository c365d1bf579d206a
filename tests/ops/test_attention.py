import torch
from hypothesis import given
from hypothesis import strategies as st

from normfast.decoding.attention import causal_attention
from normfast.ops.backend import select
from normfast.ops.cpu import BUILDS
from normfast.ops.reference import Scoring


@given(
    dim=st.sampled_from([4, 20, 64, 128]),
    kv_heads=st.sampled_from([1, 2, 4]),
    window=st.sampled_from([None, 1, 5]),
    softcap=st.sampled_from([None, 2.0]),
    biased=st.booleans(),
)
def test_each_row_attends_to_its_own_slots(backend, dtype, dim, kv_heads, window, softcap, biased):
    queries, bias = torch.randn(3, 4, dim).to(dtype), torch.randn(4, 40) * biased
    keys, values = torch.randn(2, 50, kv_heads, dim).to(dtype)
    slots, lengths = torch.randint(49, (3, 40)), torch.tensor([1, 17, 40])
    keys[49] = values[49] = torch.nan
    slots[torch.arange(40) >= lengths[:, None]] = 49
    scoring = Scoring(0.3, window, softcap, bias if biased else None)
    out = select(queries.device).attention(queries, keys, values, slots, lengths, scoring)
    for row, length in enumerate(lengths):
        seen = slots[row, :length][-(window or length) :]
        k, v = (x[seen].repeat_interleave(4 // kv_heads, 1).double() for x in (keys, values))
        scores = 0.3 * (k * queries[row]).sum(-1, keepdim=True)
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        scores += bias.T[length - len(seen) : length, :, None]
        tolerance = max(1e-5, 8 * torch.finfo(dtype).eps)
        expected = (scores.softmax(0) * v).sum(0).to(dtype)
        torch.testing.assert_close(out[row], expected, atol=tolerance, rtol=0)


@given(
    dim=st.sampled_from([4, 20, 64, 130]),
    kv_heads=st.sampled_from([1, 3]),
    window=st.sampled_from([None, 1, 70, 600]),
    softcap=st.sampled_from([None, 2.0]),
    threads=st.sampled_from([1, 3]),
)
def test_spans_and_long_rows(backend, set_threads, dim, kv_heads, window, softcap, threads):
    """The rows cross the kernel's tiles of keys, its spans of keys, and its groups of queries."""
    set_threads(threads)
    most = 150 if backend in BUILDS else 7  # the others are given only short spans
    lengths, counts = torch.tensor([1100, 1, most, 530]), torch.tensor([1, 1, most, most // 5 + 1])
    queries, (keys, values) = torch.randn(counts.sum(), 3, dim), torch.randn(2, 300, kv_heads, dim)
    slots, scoring = torch.randint(299, (4, 1100)), Scoring(0.3, window, softcap)
    keys[299] = values[299] = torch.nan
    slots[torch.arange(1100) >= lengths[:, None]] = 299
    inputs = queries, keys, values, slots, lengths, counts
    out = select(keys.device).span_attention(*inputs, scoring, most)
    for row, (own, found) in enumerate(
        zip(*(x.split(counts.tolist()) for x in (queries, out)), strict=True)
    ):
        seen = slots[row, : lengths[row]]
        q, k, v = (x.transpose(0, 1)[None].double() for x in (own, keys[seen], values[seen]))
        expected = causal_attention(q, k, v, scoring)[0].transpose(0, 1)
        torch.testing.assert_close(found, expected.float(), atol=3e-5, rtol=0)
