import torch
from hypothesis import given
from hypothesis import strategies as st

from normfast.ops.backend import select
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
