"""The kernels, compiled for Arm and run under qemu, against the reference."""

import io
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from normfast.ops.blocks import Activation, Attention, Block, Blocks, Buffers, Mlp, Norm, Projection
from normfast.ops.filters import Filters
from normfast.ops.library import FLOATS
from normfast.ops.quantized import BITS, QuantizedWeight
from normfast.ops.reference import Reference, Scoring

CSRC = Path(__file__).parents[2] / "csrc"
COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
ROWS, VOCAB, DEPTH, HEADS, SLOTS = 8, 1203, 70, 2, 5  # as in driver.cpp


def conversation():
    """What the driver reads, and what it should write."""
    k, ids, weights = Reference(), torch.arange(ROWS), torch.randn(ROWS)
    settings = [[1, 0, 1, 0], [1, 50, 0.9, 0], [1.3, 0, 0.8, 0.001], [0, 0, 1, 0]]
    filters = Filters([0.0] * 4, torch.tensor(settings * 2, dtype=torch.float64))
    inputs, results = [filters.per_row, ids, weights], []
    for dtype in FLOATS:
        inputs.append(logits := (3 * torch.randn(ROWS, VOCAB)).to(dtype))
        losses, normalizers = k.cross_entropy(logits, ids, 0.9)
        results += [*k.sample(logits, filters, ids, 3, True), k.filter_logits(logits, filters, 1)]
        results += [*k.beam_step(logits[None], weights[None], 16, True, ids), losses]
        results.append(k.cross_entropy_backward(logits, ids, normalizers, weights, 0.9))
    x, w = torch.randn(ROWS, DEPTH), torch.randn(VOCAB, DEPTH) / 8
    small, halves = [QuantizedWeight.of(w, bits) for bits in BITS], [w.half(), w.bfloat16()]
    inputs += [x, w, w.T]
    for part in (part for weight in small for part in (weight.packed, weight.scales)):
        inputs += [torch.tensor([part.nbytes]), part]
    results += [k.linear(x, weight, None) for weight in (w, w, *small, *halves)]
    slots, lengths = torch.randint(VOCAB, (ROWS, SLOTS)), ids % SLOTS + 1
    queries, cache = x.view(ROWS, HEADS, -1), w.view(VOCAB, HEADS, -1)
    results.append(k.attention(queries, cache, cache, slots, lengths, Scoring(0.1)))
    rotation = torch.randn(ROWS, 20)
    return [*inputs, *halves, slots, lengths, rotation], results + run_block(x, w, rotation)


def run_block(x, w, rotation):
    def layer(first, count):
        return [Projection(w[first : first + count])]

    dim, norm, count = DEPTH // HEADS, Norm(w[0], None, 1e-5, 1.0), torch.tensor([ROWS])
    layers = layer(1, 4 * dim), layer(200, DEPTH)
    attention = Attention(*layers, HEADS, 1, dim, 0.1, before=norm, rotation=0)
    mlp = Mlp(layer(300, 2 * DEPTH), layer(500, DEPTH), Activation.SILU, True, norm)
    model, cache = (
        Blocks([Block(attention, mlp, False, 1.0)], norm),
        list(torch.empty(2, ROWS, dim)),
    )
    run = Reference().bind_blocks(model, Buffers(cache, [rotation]))
    return [*cache, run(x, torch.arange(ROWS)[None], count, count)]


@pytest.mark.full
@pytest.mark.skipif(
    not all(map(shutil.which, (COMPILER, EMULATOR))),
    reason="needs g++-aarch64-linux-gnu and qemu-user",
)
def test_every_kernel_matches_the_reference(tmp_path):
    flags = ["-std=c++17", "-O3", "-fopenmp", "-ffp-contract=fast", "-static", f"-I{CSRC}"]
    flags += ["-DNORMFAST_ISA=baseline", "-DNORMFAST_LANES=4", "-o", tmp_path / "driver"]
    sources = [Path(__file__).with_name("driver.cpp"), *CSRC.glob("cpu/*.cpp")]
    subprocess.run([COMPILER, *flags, *sources], check=True)
    inputs, results = conversation()
    piped = b"".join(x.contiguous().view(torch.uint8).numpy().tobytes() for x in inputs)
    output = io.BytesIO(subprocess.check_output([EMULATOR, tmp_path / "driver"], input=piped))
    for expected in results:
        ours = torch.frombuffer(bytearray(output.read(expected.nbytes)), dtype=expected.dtype)
        tolerance = {"rtol": 1e-4, "atol": 1e-4} if expected.dtype == torch.float32 else {}
        assert_close(ours.view(expected.shape), expected, **tolerance)
    assert not output.read()
