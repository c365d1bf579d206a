import torch
from hypothesis import given
from hypothesis import strategies as st

from normfast.ops.backend import select


@given(
    dim=st.sampled_from([4, 20, 64]),
    kv_heads=st.sampled_from([1, 2, 4]),
    window=st.sampled_from([None, 1, 5]),
    softcap=st.sampled_from([None, 2.0]),
)
def test_each_row_attends_to_its_own_slots(backend, dim, kv_heads, window, softcap):
    queries, (keys, values) = torch.randn(3, 4, dim), torch.randn(2, 50, kv_heads, dim)
    slots, lengths = torch.randint(49, (3, 40)), torch.tensor([1, 17, 40])
    keys[49] = values[49] = torch.nan
    slots[torch.arange(40) >= lengths[:, None]] = 49
    kernels = select(queries.device)
    out = kernels.attention(queries, keys, values, slots, lengths, 0.3, window, softcap)
    for row, length in enumerate(lengths):
        seen = slots[row, :length][-(window or length) :]
        k, v = (x[seen].repeat_interleave(4 // kv_heads, 1).double() for x in (keys, values))
        scores = 0.3 * (k * queries[row]).sum(-1, keepdim=True)
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        torch.testing.assert_close(out[row], (scores.softmax(0) * v).sum(0).float())
