"""Every back end on this machine against the reference, which runs on the CPU."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfast.ops import backend
from normfast.ops.filters import Filters
from normfast.ops.gpt2_block import BlockWeights, Norm, Projection
from normfast.ops.int8 import Int8Weight, rounded_inputs
from normfast.ops.library import FLOATS
from normfast.ops.reference import Reference, Scoring

_VOCAB = 50_257  # odd, so that rows are not aligned
_SETTINGS = [[1, 0, 1, 0], [1, 50, 0.9, 0], [1.3, 0, 0.8, 0.001], [0, 0, 1, 0]]
_ROWS = (1, 3, 8, 37, 130)  # of a matrix product, whose path depends on them


class Verdict(NamedTuple):
    name: str  # the back end and where it ran
    outcome: str
    failed: bool


def _filters(logits: Tensor) -> Filters:
    return Filters([0.0] * 4, logits.new_tensor(_SETTINGS, dtype=torch.float64))


def _sample(kernels: Reference, logits: Tensor, ids: Tensor) -> Any:
    return [kernels.sample(logits, _filters(logits), ids, step, True) for step in range(4)]


def _filter_logits(kernels: Reference, logits: Tensor, ids: Tensor) -> Any:
    return kernels.filter_logits(logits, _filters(logits), 1)


def _beam_step(kernels: Reference, logits: Tensor, ids: Tensor) -> Any:
    beam_scores = ids.view(2, 2).float() / -7
    return kernels.beam_step(logits.view(2, 2, -1), beam_scores, 8, True, ids)


def _loss(kernels: Reference, logits: Tensor, ids: Tensor) -> Any:
    targets, scales = ids - 1, 100 * (ids.float() - 1.5)
    losses, normalizers = kernels.cross_entropy(logits, targets, 0.9)
    grad = kernels.cross_entropy_backward(logits, targets, normalizers, scales, 0.9)
    return losses, grad, kernels.cross_entropy_into_grad(logits, targets, scales, 0.9), logits


def _attention(kernels: Reference, logits: Tensor, ids: Tensor) -> Any:
    keys, values, queries = (logits[:3, :1280] / 4).repeat(1, 10).view(3, 100, 2, 64)
    slots = (ids[:, None] + 7 * torch.arange(70, device=ids.device)) % 100
    if kernels.name == "reference":  # which would round its scores to the dtype
        keys, values, queries = keys.float(), values.float(), queries.float()
    out = kernels.attention(
        queries[:8].view(4, 4, 64), keys, values, slots, 20 * ids + 1, Scoring(0.1)
    )
    return out.to(logits.dtype)


def _operands() -> tuple[Tensor, Tensor, Tensor]:
    """Return x, a weight and a bias, in sizes that end part of the way through a tile."""
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.randn(max(_ROWS) + 203, 1101, generator=generator).split([max(_ROWS), 203])
    return x, weight / 100, torch.randn(len(weight), generator=generator)


def _linear(kernels: Reference, *_: Tensor) -> Any:
    x, weight, bias = _operands()
    layouts = weight, weight.T.contiguous().T
    return [kernels.linear(x[:n], w, b) for n in _ROWS for w in layouts for b in (bias, None)]


def _linear_int8(kernels: Reference, *_: Tensor) -> Any:
    x, weight, bias = _operands()
    x, packed = rounded_inputs(x), Int8Weight.of(weight)  # so that no rounding is a close call
    return [kernels.linear_int8(x[:n], packed, b) for n in _ROWS for b in (bias, None)]


def _gpt2_block(kernels: Reference, *_: Tensor) -> Any:
    generator, width, inner = torch.Generator().manual_seed(0), 42, 101

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator) / 4

    shapes = [(width, 3 * width), (width, width), (width, inner), (inner, width)]
    weights = BlockWeights(
        [Norm(1 + draw(width), draw(width), 1e-5) for _ in range(2)],
        [Projection(draw(*shape) / 2, draw(shape[1])) for shape in shapes],
        0.3,
    )
    keys, values = draw(2, 60, 3, width // 3)
    slots, lengths = torch.randperm(60, generator=generator).view(3, 20), torch.tensor([1, 20, 7])
    return kernels.gpt2_block(draw(3, width), weights, keys, values, slots, lengths), keys, values


_Op = Callable[[Reference, Tensor, Tensor], Any]
_OPS: list[_Op] = [_sample, _filter_logits, _beam_step, _loss, _attention]
_CPU_OPS: list[_Op] = [_linear, _linear_int8, _gpt2_block]  # these exist only in fp32 on a CPU


def disagreements(kernels: Reference, device: torch.device) -> Iterator[str]:
    """Return the ops, with their dtypes, on which `kernels` differ from the reference."""
    drawn = 4 * torch.randn(4, _VOCAB, generator=torch.Generator().manual_seed(0))
    ids = torch.arange(4)
    for dtype in FLOATS:
        single = dtype == torch.float32
        for op in _OPS + (_CPU_OPS if single and device.type == "cpu" else []):
            ours = op(kernels, drawn.to(device, dtype, copy=True), ids.to(device))
            expected = op(Reference(), drawn.to(dtype, copy=True), ids)
            tolerance = {"rtol": 1e-4, "atol": 1e-5} if single else {}
            try:
                torch.testing.assert_close(ours, expected, check_device=False, **tolerance)  # type: ignore[arg-type]
            except AssertionError:
                yield f"{op.__name__[1:]} in {str(dtype).removeprefix('torch.')}"


def _builds(name: str) -> list[str | None]:
    if name != "cpu":
        return [None]
    from normfast.ops.cpu import BUILDS

    return list(BUILDS)


def check(device: torch.device) -> Iterator[Verdict]:
    """Return a verdict on each back end, and each instruction set, that could serve `device`."""
    for name in backend.candidates(device):
        label = f"{name} on {device}"
        try:
            for isa in _builds(name):
                label = f"{isa or name} on {device}"
                wrong = ", ".join(disagreements(backend.load(name, device, isa), device))
                yield Verdict(
                    label, f"WRONG: {wrong}" if wrong else "matches the reference", bool(wrong)
                )
        except ModuleNotFoundError as error:
            yield Verdict(label, f"not installed ({error})", False)
        except Exception as error:  # an old driver, a compiler that fails...
            yield Verdict(label, f"FAILED: {backend.first_line(error)}", True)
