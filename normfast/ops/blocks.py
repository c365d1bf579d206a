"""A transformer's blocks as plain data, which the native kernel and its reference both read.

Each tuple has the fields of its struct in csrc/cpu/layers.h, in order. A weight is
[outputs, inputs], and a tensor may be in any of fp32, fp16 and bf16.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple, Protocol

from torch import Tensor

from normfast.ops.quantized import Weight


class Norm(NamedTuple):
    """Normalises each run of len(weight) values, and multiplies by offset + weight."""

    weight: Tensor
    bias: Tensor | None
    epsilon: float
    offset: float = 0.0
    subtracts_mean: bool = False


class Lora(NamedTuple):
    down: Weight
    up: Weight
    scale: float


class Projection(NamedTuple):
    weight: Weight
    bias: Tensor | None = None
    adapters: Sequence[Lora] = ()


Projections = Sequence[Projection]  # they read one input, and their outputs lie side by side


class Activation(IntEnum):
    SILU = 0
    GELU = 1
    GELU_TANH = 2


class Attention(NamedTuple):
    qkv: Projections
    out: Projections
    heads: int
    kv_heads: int
    dim: int
    scale: float
    before: Norm | None = None
    after: Norm | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    qkv_by_head: bool = False  # each head's query, key and value are adjacent
    rotation: int = -1  # an index into `Buffers.rotations`, or -1
    window: int = 0  # 0 for none
    softcap: float = 0.0  # likewise


class Mlp(NamedTuple):
    up: Projections  # any gate comes first
    down: Projections
    activation: Activation
    gated: bool = False
    before: Norm | None = None
    after: Norm | None = None


class Block(NamedTuple):
    attention: Attention
    mlp: Mlp
    parallel: bool = False  # the MLP reads the block's input, without what attention has added
    residual_scale: float = 1.0


class Blocks(NamedTuple):
    blocks: Sequence[Block]
    final_norm: Norm | None


class Buffers(NamedTuple):
    """What the blocks read and write besides their weights. Each tensor is a dense matrix."""

    cache: Sequence[Tensor]  # each block's keys and then its values, as [slots, kv_heads * dim]
    rotations: Sequence[Tensor]  # fp32 [positions, each pair's cosine and then each pair's sine]
    kept: Tensor | None = None  # [slots, width], for the states after `kept_blocks`
    kept_blocks: int = 0


class RunBlocks(Protocol):
    def __call__(
        self,
        hidden: Tensor,
        slots: Tensor,
        lengths: Tensor,
        counts: Tensor | None = None,
        *,
        positions: Tensor | None = None,
        new_slots: Tensor | None = None,
        every_token: bool = False,
    ) -> Tensor:
        """Run all the blocks on the last counts[r] tokens of each row, or on its last one.

        Args:
            hidden: the tokens' fp32 [N, width] embeddings, row after row. It may be overwritten.
            slots: row r is the slots[r, :lengths[r]] of the cache, and the new tokens' keys and
                values are written to the last of them.
            positions: the [N] positions by which the tokens are rotated, if not their places.
            new_slots: the [N] slots to which they are written, if not the last of their rows'.
            every_token: return the [N, width] states of all the tokens.

        Returns:
            The fp32 [R, width] state of each row's last token, after the final norm.
        """
