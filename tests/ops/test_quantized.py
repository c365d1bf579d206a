import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from normfast.ops.backend import select
from normfast.ops.quantized import BITS, GROUP, RUN, QuantizedWeight


@pytest.fixture
def product(backend):
    if backend in ("cuda", "triton"):
        pytest.skip("quantised weights are for CPUs")

    def multiply(x, weight, bias=None, bits=8):
        return select(x.device).linear(x, QuantizedWeight.of(weight, bits), bias)

    return multiply


def on_the_grid(rows, depth, run):
    """Numbers that 8 bits hold exactly, with another scale in each run of a row."""
    whole = torch.randint(-127, 128, (rows, depth))
    whole[:, ::run] = 127 * (2 * torch.randint(2, whole[:, ::run].shape) - 1)
    scales = 2.0 ** torch.randint(-9, -5, whole[:, ::run].shape)
    return whole * scales.repeat_interleave(run, 1)[:, :depth]


def in_4_bits(rows, depth):
    """Numbers that 4 bits hold exactly, with another scale and sign in each run of a row."""
    whole = torch.randint(-8, 8, (rows, depth))
    whole[:, ::RUN] = -8
    shape = whole[:, ::RUN].shape
    scales = 2.0 ** torch.randint(-7, -3, shape) * (2 * torch.randint(2, shape) - 1)
    return whole * scales.repeat_interleave(RUN, 1)[:, :depth]


@given(
    bits=st.sampled_from(BITS),
    rows=st.sampled_from([0, 1, 2, 3, 4, 5, 7, 32, 100]),
    depth=st.sampled_from([1, 63, 64, 130, 1100]),
    cols=st.sampled_from([1, 17, 64, 97, 1100]),
    biased=st.booleans(),
    transposed=st.booleans(),
)
def test_what_the_bits_hold_is_exact(product, bits, rows, depth, cols, biased, transposed):
    x, bias = on_the_grid(rows, depth, GROUP), None
    weight = on_the_grid(cols, depth, depth) if bits == 8 else in_4_bits(cols, depth)
    expected = x.double() @ weight.double().T
    if biased:
        expected += (bias := torch.randn(cols))
    ours = product(x.T.contiguous().T if transposed else x, weight, bias, bits)
    assert_close(ours, expected.float(), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("bits", BITS)
def test_the_largest_bytes_do_not_saturate(product, bits):
    signs = torch.tensor([[1.0], [-1.0]]).expand(2, 4096)
    assert_close(product(signs, signs, bits=bits), signs @ signs.T)


def test_4_bits_are_nearer_than_rounding_by_the_largest_weight():
    runs = torch.randn(64 * 20, RUN)
    scales = runs.gather(1, runs.abs().argmax(1, keepdim=True)) / -8
    plain = (runs / scales).round().clamp(-8, 7) * scales
    ours = QuantizedWeight.of(runs.view(64, -1), 4).unpacked().view_as(runs)
    assert (ours - runs).norm() < 0.97 * (plain - runs).norm()


@pytest.mark.parametrize("bits", BITS)
def test_zeros_stay_zeros(bits):
    assert not QuantizedWeight.of(torch.zeros(3, 70), bits).unpacked().any()


def test_a_huge_activation_spoils_only_its_group(product):
    x, weight = torch.randn(8, 768), torch.randn(200, 768)
    x[:, 0], weight[:, :GROUP] = 1e4, 0
    exact = x @ weight.T
    assert (product(x, weight) - exact).norm() < 0.015 * exact.norm()


@pytest.mark.parametrize("flaw", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("bits", BITS)
def test_a_flaw_makes_nans_of_its_own_row(product, flaw, bits):
    x, weight = torch.zeros(3, 200), torch.randn(70, 200)
    x[1, 77] = flaw
    out = product(x, weight, bits=bits)
    assert out[1].isnan().all() and not out[::2].any()


@pytest.mark.parametrize("bits", BITS)
def test_a_row_does_not_depend_on_its_batch_or_the_threads(set_threads, bits):
    x, weight = torch.randn(130, 700), QuantizedWeight.of(torch.randn(300, 700), bits)
    set_threads(2)
    together = select(x.device).linear(x, weight, None)
    set_threads(1)
    assert torch.equal(select(x.device).linear(x[99:100], weight, None), together[99:100])
