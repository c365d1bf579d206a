"""A preallocated cache of keys and values, which stores a token once for all its rows."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor


class Cache:
    """Tokens take slots in order of arrival, and row r is the slots `table[r, :lengths[r]]`.

    So a prompt's samples share its slots, nothing is padded, and dropping a row moves no memory.
    """

    def __init__(
        self, prompts: Sequence[Sequence[int]], samples: int, new_tokens: int, device: torch.device
    ) -> None:
        sizes = torch.tensor([len(prompt) for prompt in prompts], device=device)
        ids = [token for prompt in prompts for token in prompt]
        columns = torch.arange(max(map(len, prompts)) + new_tokens, device=device)
        self.table = ((sizes.cumsum(0) - sizes)[:, None] + columns).repeat_interleave(samples, 0)
        self.lengths = sizes.repeat_interleave(samples)
        self.used = len(ids)
        self.tokens = sizes.new_empty(self.used + len(self.table) * new_tokens)
        self.tokens[: self.used] = sizes.new_tensor(ids)
        self._layers: dict[Hashable, tuple[Tensor, Tensor]] = {}

    def append(self, rows: Tensor, tokens: Tensor) -> None:
        """Give each of `rows` one more token."""
        slots = torch.arange(self.used, self.used + len(rows), device=rows.device)
        self.tokens[slots] = tokens
        self.table[rows, self.lengths[rows]] = slots
        self.lengths[rows] += 1
        self.used += len(rows)

    def write(self, layer: Hashable, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store [N, H, D] states for the N newest slots, and return the layer's whole cache."""
        if layer not in self._layers:
            self._layers[layer] = (
                keys.new_empty(len(self.tokens), *keys.shape[1:]),
                values.new_empty(len(self.tokens), *values.shape[1:]),
            )
        for stored, new in zip(self._layers[layer], (keys, values), strict=True):
            stored[self.used - len(new) : self.used] = new
        return self._layers[layer]
