import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch.testing import assert_close

from normfast.ops.backend import select
from normfast.ops.linear import linear


@given(
    rows=st.sampled_from([0, 1, 3, 7, 16, 17, 33, 64, 130]),
    depth=st.sampled_from([1, 15, 64, 200, 1100]),
    cols=st.sampled_from([1, 11, 12, 97, 256, 3100, 4160]),
    bias=st.booleans(),
    transposed=st.tuples(st.booleans(), st.booleans()),
)
def test_matches_fp64(backend, rows, depth, cols, bias, transposed):
    if backend in ("cuda", "triton"):
        pytest.skip("a GPU's matrix product is torch's")
    matrices = [
        torch.randn(depth, size).T if flip else torch.randn(size, depth + 3)[:, 3:]
        for size, flip in zip((rows, cols), transposed, strict=True)
    ]
    leaves = [x.requires_grad_() for x in (*matrices, torch.randn(cols))[: 2 + bias]]
    ours = linear(*leaves[:2], leaves[2] if bias else None)
    theirs = functional.linear(*(x.double() for x in leaves)).float()
    upstream = torch.randn(rows, cols)
    results = [(out, *torch.autograd.grad(out, leaves, upstream)) for out in (ours, theirs)]
    assert_close(*results, atol=3e-4, rtol=1e-5)


@pytest.mark.parametrize("by_input", [False, True])
@pytest.mark.parametrize("cols", [200, 256])
@pytest.mark.parametrize("depth", [88, 2101, 2104])
def test_a_row_does_not_depend_on_its_batch_or_the_threads(set_threads, by_input, cols, depth):
    x, weight = torch.randn(80, depth), torch.randn(cols, depth)
    weight = weight.T.contiguous().T if by_input else weight
    set_threads(2)
    together = linear(x, weight, None)
    for threads, rows in itertools.product((1, 3), (1, 2, 3, 5, 8, 9, 12, 20, 21)):
        set_threads(threads)
        assert torch.equal(linear(x[-rows:], weight, None), together[-rows:])


@pytest.mark.parametrize("by_input", [False, True])
def test_a_product_is_added_to_its_output(by_input):
    x, weight, out = torch.randn(1100, 130).T, torch.randn(97, 1100), torch.randn(130, 97)
    weight = weight.T.contiguous().T if by_input else weight
    expected = (out.double() + x.double() @ weight.double().T).float()
    select(x.device).linear(x, weight, out, out)
    assert_close(out, expected, atol=3e-4, rtol=1e-5)
