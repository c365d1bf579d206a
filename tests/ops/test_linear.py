import itertools
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch.testing import assert_close

from normfast.ops.backend import select
from normfast.ops.cpu import BUILDS, Cpu
from normfast.ops.library import FLOATS
from normfast.ops.linear import NativeProducts, linear


@given(
    dtype=st.sampled_from(FLOATS),
    rows=st.sampled_from([0, 1, 3, 7, 16, 17, 33, 64, 130]),
    depth=st.sampled_from([1, 15, 64, 200, 1100]),
    cols=st.sampled_from([1, 11, 12, 97, 256, 3100, 4160]),
    bias=st.booleans(),
    transposed=st.tuples(st.booleans(), st.booleans()),
)
def test_matches_fp64(backend, dtype, rows, depth, cols, bias, transposed):
    if backend in ("cuda", "triton"):
        pytest.skip("a GPU's matrix product is torch's")
    draw = partial(torch.randn, dtype=dtype)
    matrices = [
        draw(depth, size).T if flip else draw(size, depth + 3)[:, 3:]
        for size, flip in zip((rows, cols), transposed, strict=True)
    ]
    leaves = [x.requires_grad_() for x in (*matrices, draw(cols))[: 2 + bias]]
    ours = linear(*leaves[:2], leaves[2] if bias else None)
    theirs = functional.linear(*(x.double() for x in leaves)).to(dtype)
    upstream = draw(rows, cols)
    results = [(out, *torch.autograd.grad(out, leaves, upstream)) for out in (ours, theirs)]
    # Sums are in fp32, so half precision costs only the result's own rounding.
    assert_close(*results, atol=3e-4, rtol=max(1e-5, torch.finfo(dtype).eps))


@pytest.mark.parametrize("by_input", [False, True])
@pytest.mark.parametrize("cols", [200, 256])
@pytest.mark.parametrize("depth", [88, 2101, 2104])
def test_a_row_does_not_depend_on_its_batch_or_the_threads(
    set_threads, monkeypatch, dtype, by_input, cols, depth
):
    monkeypatch.setenv("NORMFAST_CPU_ISA", list(BUILDS)[-1])  # so that no product is torch's
    x, weight = torch.randn(80, depth).to(dtype), torch.randn(cols, depth).to(dtype)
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


@pytest.mark.parametrize(
    ("capability", "expected"),
    [("avx2", []), ("amx_bf16", ["by output", "by input"]), ("avx512_bf16", ["by input"])],
)
def test_torch_multiplies_many_bf16_rows_where_it_has_better_instructions(
    monkeypatch, capability, expected
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {capability: True})
    kernels, weight = Cpu(), torch.ones(8, 8).bfloat16()
    layouts = {"by output": weight, "by input": weight.T}
    assert [name for name, x in layouts.items() if kernels.prefers_torch(x, 64)] == expected
    assert not kernels.prefers_torch(weight, 8) and not kernels.prefers_torch(weight.float(), 64)


@pytest.mark.parametrize("name", ["Intel Xeon", "AMD EPYC"])
def test_mkl_multiplies_many_fp32_rows_only_on_intel(monkeypatch, name):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name})
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: True)
    chosen = [Cpu().prefers_torch(torch.ones(8, 8), rows) for rows in (32, 512)]
    assert chosen == [False, name.startswith("Intel")]


def test_any_codes_products_can_be_made_native(monkeypatch):
    x, weight, bias = (torch.randn(shape).bfloat16() for shape in ((2, 3, 40), (7, 40), (7,)))
    calls = [(x, weight, bias), (x[0, 0], weight), (x, weight[0]), (x, weight, bias[:1])]
    expected, seen, own = [functional.linear(*call) for call in calls], [], Cpu.linear
    monkeypatch.setattr(Cpu, "linear", lambda *x: seen.append(len(x[1])) or own(*x))
    with NativeProducts():
        assert_close([functional.linear(*call) for call in calls], expected)
    assert seen == [6, 1]


@pytest.mark.parametrize("by_input", [False, True])
def test_a_lora_layer_as_one_op(backend, by_input):
    from normfast.ops.linear import lora_linear

    x, a, b = (torch.randn(*x, requires_grad=True) for x in [(2, 9, 40), (3, 40), (70, 3)])
    weight, bias = torch.randn(40, 70).T if by_input else torch.randn(70, 40), torch.randn(70)
    if not x.is_cpu:
        pytest.skip("it is for the CPU")
    results = lora_linear(x, weight, bias, a, b, 0.7), x @ (weight + 0.7 * b @ a).T + bias
    upstream = torch.randn(2, 9, 70)
    ours, expected = ((y, *torch.autograd.grad(y, (x, a, b), upstream)) for y in results)
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=1e-4)
    assert lora_linear(x, weight, bias.requires_grad_(), a, b, 0.7) is None
