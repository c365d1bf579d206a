"""Attention over tokens that come with explicit positions and no padding.

Only attention needs to know which tokens belong together, and a layout tells it.
"""

from contextvars import ContextVar
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from normfast.decoding.cache import Cache
from normfast.ops import backend
from normfast.ops.reference import Scoring


def by_token(states: Tensor) -> Tensor:
    """[1, H, N, D] to [N, H, D]."""
    return states[0].transpose(0, 1)


class Layout(Protocol):
    positions: Tensor  # [B, T], in the shape that the model is given its tokens
    slots: Tensor  # [B * T]

    @property
    def cache(self) -> Cache | None: ...

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        """[B, H, T, D] queries, and [B, H_kv, T, D] keys and values, to [B, T, H, D]."""


current_layout: ContextVar[Layout] = ContextVar("normfast_layout")


class Step:
    """The newest token of each of `rows`, as [R, 1], attending to the cache.

    With no `rows` it is of all, and takes nothing from the host, so it can be replayed in a graph.
    """

    def __init__(self, cache: Cache, rows: Tensor | None = None) -> None:
        self.cache, self.table, self.lengths = cache, cache.table, cache.lengths
        if rows is not None:
            self.table, self.lengths = cache.table[rows, : cache.longest], cache.lengths[rows]
        self.positions = self.lengths[:, None] - 1
        self.slots = self.table.gather(1, self.positions)[:, 0]

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        k, v = self.cache.write(layer, self.slots, k[:, :, 0], v[:, :, 0])
        kernels = backend.select(q.device)
        return kernels.attention(q[:, :, 0], k, v, self.table, self.lengths, scoring)[:, None]


class Sequences:
    """Whole sequences, of which row r is the slots `table[r, :lengths[r]]`. Differentiable.

    The model gets the N distinct slots in order, as [1, N]. A cache stores their states.
    """

    def __init__(self, table: Tensor, lengths: Tensor, cache: Cache | None = None) -> None:
        width = int(lengths.max())
        present = torch.arange(width, device=table.device) < lengths[:, None]
        self.slots, tokens = table[:, :width][present].unique(return_inverse=True)
        # [R, L]: the token in each cell. Cells past a row's end come last, so none attends to them.
        self.grid = torch.zeros_like(table[:, :width]).masked_scatter(present, tokens)
        cells = present.flatten().nonzero()[:, 0]
        self._home = torch.empty_like(self.slots).scatter_reduce(
            0, tokens, cells, "amin", include_self=False
        )
        self.positions = self._home[None] % width
        self.cache = cache

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        q, k, v = map(by_token, (q, k, v))
        if self.cache is not None:
            self.cache.write(layer, self.slots, k, v)
        q, k, v = (
            x.index_select(0, self.grid.flatten()).unflatten(0, self.grid.shape).transpose(1, 2)
            for x in (q, k, v)
        )
        cells = _causal(q, k, v, scoring).transpose(1, 2).flatten(0, 1)
        return cells.index_select(0, self._home)[None]


def _causal(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
    """[R, H, L, D]."""
    scale, window, softcap, _ = scoring
    length = q.shape[2]
    if not softcap and (not window or window >= length):
        return functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
        )
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = (q @ k.mT).float() * scale
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    visible = q.new_ones(length, length, dtype=torch.bool).tril().triu(1 - (window or length))
    return scores.where(visible, -torch.inf).softmax(-1).to(v.dtype) @ v
