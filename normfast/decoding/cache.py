"""A preallocated cache of keys and values, which stores a token once for all its rows."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

_RESERVED_STEPS = 1024  # a larger limit is seldom reached, so its memory is taken by doubling


def _extended(tensor: Tensor, dim: int, size: int) -> Tensor:
    shape = list(tensor.shape)
    shape[dim] = size
    larger = tensor.new_empty(shape)
    larger.narrow(dim, 0, tensor.shape[dim]).copy_(tensor)
    return larger


class Cache:
    """Tokens take slots in order of arrival, and row r is the slots `table[r, :lengths[r]]`.

    So a prompt's samples share its slots and nothing is padded. Dropping a row moves no memory, and
    a beam follows its parent by copying that line of the table.
    """

    def __init__(
        self, prompts: Sequence[Sequence[int]], samples: int, new_tokens: int, device: torch.device
    ) -> None:
        self._steps, self._reserved = 0, min(new_tokens, _RESERVED_STEPS)
        sizes = torch.tensor([len(prompt) for prompt in prompts], device=device)
        ids = [token for prompt in prompts for token in prompt]
        columns = torch.arange(max(map(len, prompts)) + self._reserved, device=device)
        self.table = ((sizes.cumsum(0) - sizes)[:, None] + columns).repeat_interleave(samples, 0)
        self.lengths = sizes.repeat_interleave(samples)
        self.used = len(ids)
        self.tokens = sizes.new_empty(self.used + len(self.table) * self._reserved)
        self.tokens[: self.used] = sizes.new_tensor(ids)
        self.layers: dict[Hashable, tuple[Tensor, Tensor]] = {}  # keys and values, each [S, H, D]

    def append(self, rows: Tensor, tokens: Tensor, parents: Tensor | None = None) -> None:
        """Give each of `rows` one more token, after the history of its parent row or its own."""
        if self._steps == self._reserved:
            self._grow()
        if parents is not None:
            self.table[rows] = self.table[parents]
        slots = torch.arange(self.used, self.used + len(rows), device=rows.device)
        self.tokens[slots] = tokens
        self.table[rows, self.lengths[rows]] = slots
        self.lengths[rows] += 1
        self.used += len(rows)
        self._steps += 1

    def _grow(self) -> None:
        extra = max(1, self._reserved)
        size = len(self.tokens) + len(self.table) * extra
        self._reserved += extra
        self.table = _extended(self.table, 1, self.table.shape[1] + extra)
        self.tokens = _extended(self.tokens, 0, size)
        for layer, (keys, values) in self.layers.items():
            self.layers[layer] = _extended(keys, 0, size), _extended(values, 0, size)

    def write(
        self, layer: Hashable, slot: int, keys: Tensor, values: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Store [N, H, D] states from `slot` on, and return the layer's whole cache."""
        if layer not in self.layers:
            self.layers[layer] = (
                keys.new_empty(len(self.tokens), *keys.shape[1:]),
                values.new_empty(len(self.tokens), *values.shape[1:]),
            )
        for stored, new in zip(self.layers[layer], (keys, values), strict=True):
            stored[slot : slot + new.shape[0]] = new
        return self.layers[layer]
