"""The weights of a GPT-2 block, as a back end's `gpt2_block` takes them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from normfast.ops.int8 import Int8Weight


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor
    epsilon: float


class Projection(NamedTuple):
    weight: Tensor | Int8Weight  # a tensor is [inputs, outputs], as in transformers' Conv1D
    bias: Tensor


@dataclass(frozen=True)
class BlockWeights:
    """Every tensor is dense, and is fp32 unless it is part of an `Int8Weight`."""

    norms: list[Norm]  # before attention, and before the MLP
    projections: list[Projection]  # queries, keys and values; attention's output; up; down
    scale: float  # of the attention scores

    @cached_property
    def native_arguments(self) -> tuple[Any, ...]:
        """The addresses and the scalars, in the order of csrc's BlockArgs."""
        addresses = [x.data_ptr() for norm in self.norms for x in (norm.weight, norm.bias)]
        for weight, bias in self.projections:
            if isinstance(weight, Int8Weight):
                addresses += [weight.packed.data_ptr(), weight.scales.data_ptr(), bias.data_ptr()]
            else:
                addresses += [weight.data_ptr(), 0, bias.data_ptr()]
        inner = len(self.projections[2].bias)
        return addresses, *(norm.epsilon for norm in self.norms), self.scale, inner
