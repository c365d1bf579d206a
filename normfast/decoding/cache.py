"""A preallocated cache of keys and values, which stores a token once for all its rows."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from normfast.ops import backend

_RESERVED_STEPS = 1024  # a larger limit is seldom reached, so its memory is taken by doubling


def _extended(tensor: Tensor, dim: int, size: int) -> Tensor:
    shape = list(tensor.shape)
    shape[dim] = size
    larger = tensor.new_empty(shape)
    larger.narrow(dim, 0, tensor.shape[dim]).copy_(tensor)
    return larger


def _room(states: Tensor, slots: int) -> Tensor:
    shape = states.shape[1:]
    return backend.select(states.device).empty(states, slots, shape.numel()).view(slots, *shape)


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
        self.longest = max(
            map(len, prompts)
        )  # no row is longer, and the host knows it with no sync
        self.tokens = sizes.new_empty(self.used + len(self.table) * self._reserved)
        self.tokens[: self.used] = sizes.new_tensor(ids)
        self.layers: dict[Hashable, tuple[Tensor, ...]] = {}  # as a rule, [S, H, D] keys and values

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
        self.longest += 1
        self._steps += 1

    def _grow(self) -> None:
        extra = max(1, self._reserved)
        size = len(self.tokens) + len(self.table) * extra
        self._reserved += extra
        self.table = _extended(self.table, 1, self.table.shape[1] + extra)
        self.tokens = _extended(self.tokens, 0, size)
        for layer, stored in self.layers.items():
            self.layers[layer] = tuple(_extended(states, 0, size) for states in stored)

    def write(self, layer: Hashable, slots: Tensor, *states: Tensor) -> tuple[Tensor, ...]:
        """Store each of the [N, ...] `states` at [N] `slots`, and return all that the layer has."""
        if layer not in self.layers:
            self.layers[layer] = tuple(_room(x, len(self.tokens)) for x in states)
        for stored, new in zip(self.layers[layer], states, strict=True):
            stored.index_copy_(0, slots, new)
        return self.layers[layer]
