import pytest
import torch

from normfast.ops import backend as backends
from normfast.ops import check
from normfast.ops.cpu import Cpu

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(check, "_VOCAB", 1301)


def test_every_back_end_passes(backend, device):
    kernels = backends.select(torch.empty(0).device)
    with CPU:
        assert list(check.disagreements(kernels, device)) == []


@pytest.mark.parametrize(
    ("method", "op"),
    [
        ("sample", "sample"),
        ("filter_logits", "filter_logits"),
        ("beam_step", "beam_step"),
        ("cross_entropy_backward", "loss"),
        ("attention", "attention"),
    ],
)
def test_a_wrong_kernel_is_named(monkeypatch, method, op):
    right = getattr(Cpu, method)
    monkeypatch.setattr(Cpu, method, lambda self, x, *rest: right(self, x.roll(1, -1), *rest))
    verdict = next(check.check(CPU))
    assert verdict.failed
    assert verdict.outcome == f"WRONG: {op} in float32, {op} in float16, {op} in bfloat16"


@pytest.mark.parametrize(
    ("op", "affected"),
    [
        ("linear", lambda weight: torch.is_tensor(weight) and weight.stride(1) == 1),
        ("linear", lambda weight: torch.is_tensor(weight) and weight.stride(0) == 1),
        ("quantized_linear", lambda weight: getattr(weight, "bits", 0) == 8),
        ("quantized_linear", lambda weight: getattr(weight, "bits", 0) == 4),
    ],
    ids=["by output", "by input", "int8", "int4"],
)
def test_a_wrong_product_is_named(monkeypatch, op, affected):
    right = Cpu.linear
    monkeypatch.setattr(
        Cpu, "linear", lambda self, x, w, bias: right(self, x, w, bias) + 1e-3 * affected(w)
    )
    verdict = next(check.check(CPU))
    assert verdict[1:] == (f"WRONG: {op} in float32, {op} in float16, {op} in bfloat16", True)


def test_wrong_blocks_are_named(monkeypatch):
    right = Cpu.bind_blocks

    def with_a_wider_window(self, model, buffers):
        blocks = [
            x._replace(attention=x.attention._replace(window=71)) if x.attention.window else x
            for x in model.blocks
        ]
        return right(self, model._replace(blocks=blocks), buffers)

    monkeypatch.setattr(Cpu, "bind_blocks", with_a_wider_window)
    assert next(check.check(CPU)).outcome.startswith("WRONG: blocks in float32")


@pytest.mark.parametrize("error", [ModuleNotFoundError("no triton"), RuntimeError("old driver")])
def test_an_absent_back_end_is_no_failure_and_a_broken_one_is(monkeypatch, error):
    def load(*_):
        raise error

    monkeypatch.setattr(backends, "load", load)
    verdicts = list(check.check(torch.device("cuda")))
    assert [v.failed for v in verdicts] == [isinstance(error, RuntimeError)] * 2
    assert all(str(error) in v.outcome for v in verdicts)
