import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from normfast.ops.backend import select
from normfast.ops.int8 import GROUP, Int8Weight


@pytest.fixture
def product(backend):
    if backend in ("cuda", "triton"):
        pytest.skip("int8 is for CPUs")
    return lambda x, w, bias=None: select(x.device).linear_int8(x, Int8Weight.of(w), bias)


def on_the_grid(rows, depth, run):
    """Numbers that 8 bits hold exactly, with another scale in each run of a row."""
    whole = torch.randint(-127, 128, (rows, depth))
    whole[:, ::run] = 127 * (2 * torch.randint(2, whole[:, ::run].shape) - 1)
    scales = 2.0 ** torch.randint(-9, -5, whole[:, ::run].shape)
    return whole * scales.repeat_interleave(run, 1)[:, :depth]


@given(
    rows=st.sampled_from([0, 1, 2, 3, 4, 5, 7, 32, 100]),
    depth=st.sampled_from([1, 63, 64, 130, 1100]),
    cols=st.sampled_from([1, 17, 64, 97, 1100]),
    biased=st.booleans(),
    transposed=st.booleans(),
)
def test_what_8_bits_hold_is_multiplied_exactly(product, rows, depth, cols, biased, transposed):
    x, weight, bias = on_the_grid(rows, depth, GROUP), on_the_grid(cols, depth, depth), None
    expected = x.double() @ weight.double().T
    if biased:
        expected += (bias := torch.randn(cols))
    ours = product(x.T.contiguous().T if transposed else x, weight, bias)
    assert_close(ours, expected.float(), atol=1e-4, rtol=1e-5)


def test_the_largest_bytes_do_not_saturate(product):
    signs = torch.tensor([[1.0], [-1.0]]).expand(2, 4096)
    assert_close(product(signs, signs), signs @ signs.T)


def test_a_huge_activation_spoils_only_its_group(product):
    x, weight = torch.randn(8, 768), torch.randn(200, 768)
    x[:, 0], weight[:, :GROUP] = 1e4, 0
    exact = x @ weight.T
    assert (product(x, weight) - exact).norm() < 0.015 * exact.norm()


@pytest.mark.parametrize("flaw", [torch.nan, torch.inf, -torch.inf])
def test_a_flaw_makes_nans_of_its_own_row(product, flaw):
    x, weight = torch.zeros(3, 200), torch.randn(70, 200)
    x[1, 77] = flaw
    out = product(x, weight)
    assert out[1].isnan().all() and not out[::2].any()


def test_a_row_does_not_depend_on_its_batch_or_the_threads(set_threads):
    x, weight = torch.randn(130, 700), Int8Weight.of(torch.randn(300, 700))
    set_threads(2)
    together = select(x.device).linear_int8(x, weight, None)
    set_threads(1)
    assert torch.equal(select(x.device).linear_int8(x[99:100], weight, None), together[99:100])
