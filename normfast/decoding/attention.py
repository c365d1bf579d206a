"""Attention over a flat list of tokens.

The model sees one sequence, [1, N], with explicit positions and no padding. Only attention needs to
know which tokens belong together, and a layout tells it.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from normfast.decoding.cache import Cache
from normfast.ops import backend


class Scoring(NamedTuple):
    scale: float
    window: int | None
    softcap: float | None


class Layout(Protocol):
    positions: Tensor  # [N]

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        """[N, H, D] queries, and [N, H_kv, D] keys and values, to [N, H, D]."""


class Step:
    """The newest token of each of `rows`, attending to the cache."""

    def __init__(self, cache: Cache, rows: Tensor) -> None:
        self._cache, self._table, self._lengths = cache, cache.table[rows], cache.lengths[rows]
        self.positions = self._lengths - 1

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        keys, values = self._cache.write(layer, k, v)
        return backend.select(q.device).attention(
            q, keys, values, self._table, self._lengths, *scoring
        )


class Sequences:
    """Whole sequences, of which row r is the slots `table[r, :lengths[r]]`. Differentiable.

    The N tokens are the distinct slots, in order. With a cache, their states are stored in it.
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
        self.positions = self._home % width
        self._cache = cache

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        if self._cache is not None:
            self._cache.write(layer, k, v)
        q, k, v = (
            x.index_select(0, self.grid.flatten()).unflatten(0, self.grid.shape).transpose(1, 2)
            for x in (q, k, v)
        )
        return _causal(q, k, v, scoring).transpose(1, 2).flatten(0, 1).index_select(0, self._home)


def _causal(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
    """[R, H, L, D]."""
    scale, window, softcap = scoring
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
