"""Weights rounded to 8 bits, in the layout of csrc's Int8Args."""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

PANEL, GROUP = 64, 64  # the outputs that are stored together, and the inputs that share a scale


def rounded(x: Tensor) -> tuple[Tensor, Tensor]:
    """Round to whole numbers from -127 to 127, and return them with each last axis's scale."""
    largest = x.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    return (x * (127 / largest)).round_(), largest / 127


class Int8Weight(NamedTuple):
    packed: (
        Tensor  # uint8 [N / PANEL, K / 4, PANEL, 4], plus 128; padded to whole panels and groups
    )
    scales: Tensor  # fp32 [N]
    depth: int  # K

    @classmethod
    def of(cls, weight: Tensor) -> Self:
        """Quantize an [N, K] weight, with a scale for each output."""
        values, scales = rounded(weight.detach().float())
        cols, depth = weight.shape
        values = functional.pad(values.add_(128).byte(), (0, -depth % GROUP, 0, -cols % PANEL))
        packed = values.unflatten(1, (-1, 4)).unflatten(0, (-1, PANEL)).transpose(1, 2)
        return cls(packed.contiguous(), scales.flatten(), depth)

    def unpacked(self) -> Tensor:
        """Return the fp32 [N, K] weight that it stands for."""
        values = self.packed.transpose(1, 2).flatten(2).flatten(0, 1)
        return (values[: len(self.scales), : self.depth].float() - 128) * self.scales[:, None]


def rounded_inputs(x: Tensor) -> Tensor:
    """Return [M, K] x, as the product in 8 bits sees it."""
    groups = functional.pad(x, (0, -x.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    return torch.mul(*rounded(groups)).flatten(1)[:, : x.shape[1]]
