"""Every back end on this machine against the reference, which runs on the CPU."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfast.ops import backend, fused_step
from normfast.ops.blocks import (
    Activation,
    Attention,
    Block,
    Blocks,
    Buffers,
    Lora,
    Mlp,
    Norm,
    Projection,
)
from normfast.ops.filters import Filters
from normfast.ops.first_use import first_line
from normfast.ops.library import FLOATS
from normfast.ops.quantized import BITS, QuantizedWeight, rounded_inputs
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
    both, gradients = logits.clone(), torch.stack([scales, scales.flip(0) / 10])
    entropy = *kernels.cross_entropy_and_entropy(both, targets, 0.9, 5.0, gradients), both
    return (
        *entropy,
        losses,
        grad,
        kernels.cross_entropy_into_grad(logits, targets, scales, 0.9),
        logits,
    )


def _attention(kernels: Reference, logits: Tensor, ids: Tensor) -> Any:
    keys, values, queries = (logits[:3, :1280] / 4).repeat(1, 10).view(3, 100, 2, 64)
    slots = (ids[:, None] + 7 * torch.arange(70, device=ids.device)) % 100
    if kernels.name == "reference":  # which would round its scores to the dtype
        keys, values, queries = keys.float(), values.float(), queries.float()
    out = kernels.attention(
        queries[:8].view(4, 4, 64), keys, values, slots, 20 * ids + 1, Scoring(0.1)
    )
    return out.to(logits.dtype)


def _span_attention(kernels: Reference, logits: Tensor, ids: Tensor) -> Any:
    keys, values, queries = (logits[:3, :1280] / 4).repeat(1, 10).view(3, 100, 2, 64)
    slots, counts = (ids[:, None] + 7 * torch.arange(90, device=ids.device)) % 100, 10 * ids + 1
    spans = slots, 25 * ids + 1, counts, Scoring(0.1, window=40)
    if kernels.name == "reference":
        keys, values, queries = keys.float(), values.float(), queries.float()
    return kernels.span_attention(queries[:64], keys, values, *spans).to(logits.dtype)


def _operands() -> tuple[Tensor, Tensor, Tensor]:
    """Return x, a weight and a bias, in sizes that end part of the way through a tile."""
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.randn(max(_ROWS) + 203, 1101, generator=generator).split([max(_ROWS), 203])
    return x, weight / 100, torch.randn(len(weight), generator=generator)


def _linear(kernels: Reference, logits: Tensor, ids: Tensor) -> Any:
    x, weight, bias = _operands()  # x stays in fp32, and so does the result
    layouts = [w.to(logits.dtype) for w in (weight, weight.T.contiguous().T)]
    return [kernels.linear(x[:n], w, b) for n in _ROWS for w in layouts for b in (bias, None)]


def _quantized_linear(kernels: Reference, logits: Tensor, ids: Tensor) -> Any:
    x, weight, bias = _operands()
    x = rounded_inputs(x)  # so that no rounding is a close call
    packed = [QuantizedWeight.of(weight.to(logits.dtype), bits) for bits in BITS]
    return [kernels.linear(x[:n], w, b) for n in _ROWS for w in packed for b in (bias, None)]


def example_blocks(dtype: torch.dtype) -> tuple[Blocks, Buffers]:
    """Return three blocks that between them have every feature, and a cache of 900 slots."""
    generator, width, inner, dim = torch.Generator().manual_seed(0), 42, 101, 14

    def draw(*shape: int) -> Tensor:
        return (torch.randn(shape, generator=generator) / 4).to(dtype)

    def layer(outputs: int, inputs: int = width, rank: int = 0) -> Projection:
        adapters = [Lora(draw(rank, inputs), draw(outputs, rank), 0.5)] if rank else []
        return Projection(draw(outputs, inputs) / 2, None, adapters)

    def by_input(outputs: int, inputs: int = width) -> list[Projection]:
        return [Projection(draw(inputs, outputs).T / 2, draw(outputs))]

    def rms(size: int = width) -> Norm:
        return Norm(draw(size), None, 1e-6, offset=1.0)

    centred = Norm(1 + draw(width), draw(width), 1e-5, subtracts_mean=True)
    plain = Attention(by_input(3 * width), by_input(width), 3, 3, dim, 0.3, before=centred)
    mlp = Mlp(by_input(inner), by_input(width, inner), Activation.GELU_TANH, before=centred)
    qkv = [layer(width, rank=3), layer(dim), layer(dim, rank=2)]
    grouped = Attention(qkv, [layer(width)], 3, 1, dim, 0.3, rms(), rms(), rms(dim), rms(dim))
    grouped = grouped._replace(rotation=0, window=70, softcap=2.0)
    gate_and_up = [layer(inner), layer(inner)]
    gated = Mlp(gate_and_up, [layer(width, inner, 4)], Activation.SILU, True, rms(), rms())
    by_head = plain._replace(qkv_by_head=True, rotation=1)
    blocks = [
        Block(plain, mlp, False, 1.0),
        Block(grouped, gated, False, 0.5),
        Block(by_head, mlp._replace(activation=Activation.GELU), True, 1.0),
    ]
    cache = [draw(900, x.attention.kv_heads * dim) for x in blocks for _ in "kv"]
    angles = [torch.arange(600.0)[:, None] * draw(pairs).float() for pairs in (dim // 2, 3)]
    rotations = [torch.cat([x.cos(), x.sin()], 1) for x in angles]
    return Blocks(blocks, rms()), Buffers(cache, rotations, draw(900, width), 2)


def _blocks(kernels: Reference, logits: Tensor, ids: Tensor) -> Any:
    model, buffers = example_blocks(logits.dtype)
    run, generator = kernels.bind_blocks(model, buffers), torch.Generator().manual_seed(0)
    order = torch.randperm(900, generator=generator)
    slots = torch.stack([order.roll(-first)[:600] for first in (0, 600, 800)])
    lengths, counts = torch.tensor([590, 150, 1]), torch.tensor([2, 150, 1])
    hidden = torch.randn(162, 42, generator=generator).split([153, 3, 6])
    elsewhere = {"positions": torch.arange(6) * 7, "new_slots": order[-6:]}
    results = [
        run(hidden[0], slots, lengths, counts),
        run(hidden[1], slots, lengths + 1),
        run(hidden[2], slots, lengths + 1, torch.tensor([3, 1, 2]), **elsewhere, every_token=True),
    ]
    return [*results, *buffers.cache, buffers.kept]


def _on(device: torch.device, value: Any) -> Any:
    """Copy the tensors in nested lists and named tuples."""
    if isinstance(value, list):
        return [_on(device, x) for x in value]
    if isinstance(value, tuple):
        return type(value)(*(_on(device, x) for x in value))
    return value.to(device, copy=True) if isinstance(value, Tensor) else value


def step_agrees(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a GPU's fused step gives the reference's states, and writes its keys and values."""
    (model, buffers), generator = example_blocks(dtype), torch.Generator().manual_seed(0)
    slots = torch.randperm(900, generator=generator).view(2, -1)
    inputs = [torch.randn(2, 42, generator=generator), slots, torch.tensor([300, 2])]
    there, positions = _on(device, buffers), torch.tensor([299, 7])
    ours = fused_step.run_step(_on(device, model), there, *_on(device, [*inputs, positions]))
    expected = Reference().bind_blocks(model, buffers)(*inputs, positions=positions)
    # Unlike the reference, it rounds each product's result to the dtype.
    tolerance = max(1e-4, 8 * torch.finfo(dtype).eps)
    found: list[Any] = [ours, there.kept, *there.cache]
    wanted: list[Any] = [expected, buffers.kept, *buffers.cache]
    pairs = zip(found, wanted, strict=True)
    return all(torch.allclose(x.cpu().float(), y.float(), tolerance, tolerance) for x, y in pairs)


_Dtypes = Sequence[torch.dtype]
_Op = Callable[[Reference, Tensor, Tensor], Any]
_OPS: list[_Op] = [_sample, _filter_logits, _beam_step, _loss, _attention, _span_attention]
_CPU_OPS: list[_Op] = [_linear, _quantized_linear, _blocks]


def _assert_close(ours: Any, expected: Any, op: _Op, dtype: torch.dtype) -> None:
    """Compare tensors, or nested sequences of them, which `op` made from inputs in `dtype`."""
    if not isinstance(expected, Tensor):
        for own, wanted in zip(ours, expected, strict=True):
            _assert_close(own, wanted, op, dtype)
        return
    tolerance: dict[str, Any] = {}
    if op is _blocks and dtype != torch.float32:
        # A state that is rounded the other way in one block changes those of the next.
        tolerance = dict.fromkeys(["rtol", "atol"], 4 * torch.finfo(dtype).eps)
    elif expected.dtype == torch.float32:  # the order of a long sum differs
        tolerance = {"rtol": 1e-4, "atol": 1e-5}
    torch.testing.assert_close(ours, expected, check_device=False, **tolerance)


def disagreements(
    kernels: Reference, device: torch.device, dtypes: _Dtypes = FLOATS
) -> Iterator[str]:
    """Return the ops, with their dtypes, on which `kernels` differ from the reference."""
    drawn = 4 * torch.randn(4, _VOCAB, generator=torch.Generator().manual_seed(0))
    ids = torch.arange(4)
    for dtype in dtypes:
        name = str(dtype).removeprefix("torch.")
        for op in _OPS + (_CPU_OPS if device.type == "cpu" else []):
            ours = op(kernels, drawn.to(device, dtype, copy=True), ids.to(device))
            expected = op(Reference(), drawn.to(dtype, copy=True), ids)
            try:
                _assert_close(ours, expected, op, dtype)
            except AssertionError:
                yield f"{op.__name__[1:]} in {name}"
        if device.type != "cpu" and kernels.name == "triton" and not step_agrees(device, dtype):
            yield f"the fused step in {name}"


def _builds(name: str) -> list[str | None]:
    if name != "cpu":
        return [None]
    from normfast.ops.cpu import BUILDS

    return list(BUILDS)


def check(device: torch.device, dtypes: _Dtypes = FLOATS) -> Iterator[Verdict]:
    """Return a verdict on each back end, and each instruction set, that could serve `device`."""
    for name in backend.candidates(device):
        label = f"{name} on {device}"
        try:
            for isa in _builds(name):
                label = f"{isa or name} on {device}"
                wrong = ", ".join(disagreements(backend.load(name, device, isa), device, dtypes))
                yield Verdict(
                    label, f"WRONG: {wrong}" if wrong else "matches the reference", bool(wrong)
                )
        except ModuleNotFoundError as error:
            yield Verdict(label, f"not installed ({error})", False)
        except Exception as error:  # an old driver, a compiler that fails...
            yield Verdict(label, f"FAILED: {first_line(error)}", True)
