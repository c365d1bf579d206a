"""Weights rounded to 8 or 4 bits, in the layout of csrc's Weight."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

PANEL = 64  # the outputs that are stored together
GROUP = 64  # the inputs of x that share a scale
RUN = 32  # the weights of one output that share a scale, in 4 bits
BITS = (8, 4)
# Where a run's largest weight may be put among the levels -8 to 7. Clipping it can help the rest.
_ANCHORS = (-8.0, -7.0, -7.5, -8.5, -9.0, 7.0, 7.5)
_CACHED = 1 << 17  # weights that are fitted at once, so that each pass over them stays in cache


def rounded(x: Tensor) -> tuple[Tensor, Tensor]:
    """Round to whole numbers from -127 to 127, and return them with each last axis's scale."""
    largest = x.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    return (x * (127 / largest)).round_(), largest / 127


def rounded_inputs(x: Tensor) -> Tensor:
    """Return [M, K] x, as a product with a quantised weight sees it."""
    groups = functional.pad(x.float(), (0, -x.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    return torch.mul(*rounded(groups)).flatten(1)[:, : x.shape[1]]


def _levels(runs: Tensor, scales: Tensor) -> Tensor:
    return (runs * scales.reciprocal().where(scales.abs() > 1e-30, 0)).round_().clamp_(-8, 7)


def _fit_runs(runs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the levels and the bf16 scale with the least squared error, for each of the runs."""
    runs = runs.float()
    low, high = runs.amin(-1, keepdim=True), runs.amax(-1, keepdim=True)
    largest = high.where(high > -low, low)
    best, most = largest / _ANCHORS[0], torch.zeros_like(largest)
    for anchor in _ANCHORS:
        levels = _levels(runs, largest / anchor)
        overlap = (levels * runs).sum(-1, keepdim=True)
        scales = overlap / levels.square_().sum(-1, keepdim=True).clamp_(min=1)
        explained = overlap * scales  # the squared error is the run's squared norm less this
        best, most = scales.where(explained > most, best), explained.maximum(most)
    best = best.bfloat16()
    return _levels(runs, best.float()).add_(8).byte(), best


def _in_panels(values: Tensor, together: int) -> Tensor:
    """Turn [N, K] into [N / PANEL, K / together, PANEL, together]."""
    return values.reshape(len(values) // PANEL, PANEL, -1, together).transpose(1, 2)


def _from_panels(panels: Tensor) -> Tensor:
    return panels.transpose(1, 2).flatten(2).flatten(0, 1)


@dataclass(frozen=True)
class QuantizedWeight:
    """An [N, K] weight, which is padded to whole panels of outputs and whole groups of inputs.

    Attributes:
        packed: uint8 [N / PANEL, K / 4, PANEL, 4], plus 128. In 4 bits it is
            [N / PANEL, K / 8, PANEL, 4], plus 8, with four inputs in the bytes' low halves and the
            next four in their high halves.
        scales: fp32 [N], unpadded. In 4 bits they are bf16 [N / PANEL, K / RUN, PANEL].

    Raises:
        ValueError: the tensors are not as the shape and the bits require. The kernels trust them.
    """

    packed: Tensor
    scales: Tensor
    shape: tuple[int, int]
    bits: int

    def __post_init__(self) -> None:
        panels, depth = -(-self.shape[0] // PANEL), self.shape[1] + -self.shape[1] % GROUP
        scales = {
            8: (torch.float32, self.shape[:1]),
            4: (torch.bfloat16, (panels, depth // RUN, PANEL)),
        }
        expected = [
            (torch.uint8, (panels, depth * self.bits // 32, PANEL, 4)),
            scales.get(self.bits),
        ]
        if [(x.dtype, x.shape) for x in (self.packed, self.scales)] != expected:
            raise ValueError(f"its tensors are not a {list(self.shape)} weight in {self.bits} bits")

    @classmethod
    def of(cls, weight: Tensor, bits: int = 8) -> Self:
        """Quantise an [N, K] weight."""
        cols, depth = weight.shape
        padded = functional.pad(weight.detach(), (0, -depth % GROUP, 0, -cols % PANEL))
        if bits == 8:
            values, scales = rounded(padded.float())
            packed, scales = _in_panels(values.add_(128).byte(), 4), scales[:cols, 0]
        else:
            parts = zip(*map(_fit_runs, padded.reshape(-1, RUN).split(_CACHED // RUN)), strict=True)
            values, scales = (torch.cat(part).view(len(padded), -1) for part in parts)
            values, scales = _in_panels(values, 8), _in_panels(scales, 1)[..., 0]
            packed = values[..., :4] | values[..., 4:] << 4
        return cls(packed.contiguous(), scales.contiguous(), (cols, depth), bits)

    def rows(self, index: Tensor) -> Tensor:
        """Return the fp32 [..., K] rows of an 8-bit weight that `index` names."""
        scales = functional.embedding(index, self.scales[:, None])  # which checks the range
        values = self.packed[index // PANEL, :, index % PANEL].flatten(-2)[..., : self.shape[1]]
        return (values.float() - 128) * scales

    def unpacked(self) -> Tensor:
        """Return the fp32 [N, K] weight that it stands for."""
        cols, depth = self.shape
        if self.bits == 8:
            return (_from_panels(self.packed)[:cols, :depth].float() - 128) * self.scales[:, None]
        values = _from_panels(torch.cat([self.packed & 15, self.packed >> 4], -1)).float() - 8
        scales = _from_panels(self.scales[..., None]).repeat_interleave(RUN, 1)
        return (values * scales)[:cols, :depth]


Weight = Tensor | QuantizedWeight
