"""A paged KV cache, which stores a token once for all the rows that share it."""

import math
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from normfast.ops import backend

PAGE = 16  # slots
# The first allocation has room for this many steps, up to this many slots. Later ones double it.
_SPARE_STEPS, _SPARE_SLOTS = 256, 4096
_STATIC_STEPS = 128  # the fewest that a static batch reserves, since growing ends its CUDA graph


def _pages(slots: int) -> int:
    return -(-slots // PAGE)


def _extended(tensor: Tensor, dim: int, size: int) -> Tensor:
    shape = list(tensor.shape)
    shape[dim] = size
    larger = tensor.new_empty(shape)
    larger.narrow(dim, 0, tensor.shape[dim]).copy_(tensor)
    return larger


class Cache:
    """Row r is the slots `table[r, :lengths[r]]`, so nothing is padded and no token is moved.

    A prompt's samples share its slots, and a beam follows its parent by copying that row of the
    table. New tokens go to pages that their row has reserved, whose slots follow in its table. A
    page is free again once no live row refers to it.

    Args:
        prompts: token ids. Each has `samples` consecutive rows.
        new_tokens: the most that a row will be given. It only caps what is reserved.
        static: every row lives to the end, and there must be no host sync.
    """

    def __init__(
        self,
        prompts: Sequence[Sequence[int]],
        samples: int,
        new_tokens: int,
        device: torch.device,
        *,
        static: bool = False,
    ) -> None:
        ids = [token for prompt in prompts for token in prompt]
        sizes = torch.tensor([len(prompt) for prompt in prompts], device=device)
        self.longest = max(map(len, prompts))  # no row is longer, and the host knows it
        self.lengths = sizes.repeat_interleave(samples)
        self.frees_pages = not static  # if not, a finished row can still be read
        self._static, self._limit = static, new_tokens
        self._steps = self._reserved_steps = 0
        self._pages_used = _pages(len(ids))  # no later page has been handed out

        rows = len(self.lengths)
        steps = PAGE * _pages(min(new_tokens, _STATIC_STEPS if static else _SPARE_STEPS))
        spare = rows * steps if static else min(rows * steps, _SPARE_SLOTS)
        columns = torch.arange(self.longest + steps, device=device)
        self.table = ((sizes.cumsum(0) - sizes)[:, None] + columns).repeat_interleave(samples, 0)
        self.tokens = sizes.new_empty(PAGE * self._pages_used + spare)
        self.tokens[: len(ids)] = sizes.new_tensor(ids)
        self.layers: dict[Hashable, tuple[Tensor, ...]] = {}  # as a rule, [S, H, D] keys and values

    def add_layer(self, layer: Hashable, like: Tensor, *shapes: Sequence[int]) -> None:
        """Make room in every slot for a state of each of `shapes`, in the dtype of `like`."""
        empty, slots = backend.select(like.device).empty, len(self.tokens)
        self.layers[layer] = tuple(empty(like, slots, math.prod(x)).view(slots, *x) for x in shapes)

    def write(self, layer: Hashable, slots: Tensor, *states: Tensor) -> tuple[Tensor, ...]:
        """Store each of the [N, ...] `states` at [N] `slots`, and return all that the layer has."""
        if layer not in self.layers:
            self.add_layer(layer, states[0], *(x.shape[1:] for x in states))
        for stored, new in zip(self.layers[layer], states, strict=True):
            stored.index_copy_(0, slots, new)
        return self.layers[layer]

    def follow(self, rows: Tensor, parents: Tensor) -> None:
        """Give each of `rows` the history of its parent, a row of equal length."""
        is_history = (
            torch.arange(self.table.shape[1], device=rows.device) < self.lengths[rows, None]
        )
        self.table[rows] = self.table[parents].where(is_history, self.table[rows])

    def append(self, rows: Tensor, tokens: Tensor) -> None:
        """Give each of `rows` one more token. Any other row has ended for good."""
        if self._steps == self._reserved_steps:
            self._reserve(rows)
        if rows.shape == self.lengths.shape:  # indexing costs a small model's step too much
            self.tokens.index_copy_(0, self.table.gather(1, self.lengths[:, None])[:, 0], tokens)
            self.lengths += 1
        else:
            self.tokens[self.table[rows, self.lengths[rows]]] = tokens
            self.lengths[rows] += 1
        self.longest += 1
        self._steps += 1

    def _reserve(self, rows: Tensor) -> None:
        """Give each of `rows` the pages for its next steps."""
        wanted = max(_STATIC_STEPS, self._steps) if self._static else PAGE
        each = _pages(max(1, min(wanted, self._limit - self._steps)))
        pages = self._allocate(rows, len(rows) * each)
        if (width := self.longest + each * PAGE) > self.table.shape[1]:
            later = 0 if self._static else min(self._steps, max(0, self._limit - self._steps))
            self.table = _extended(self.table, 1, width + later)
        slots = pages.view(len(rows), each, 1) * PAGE + torch.arange(PAGE, device=rows.device)
        columns = self.lengths[rows, None] + torch.arange(each * PAGE, device=rows.device)
        self.table[rows[:, None], columns] = slots.flatten(1)
        self._reserved_steps += each * PAGE

    def _allocate(self, rows: Tensor, count: int) -> Tensor:
        """Return `count` pages to which none of `rows` refers, and grow if there are too few."""
        freed = self._unreferenced_pages(rows)[:count] if self.frees_pages else rows[:0]
        first, self._pages_used = self._pages_used, self._pages_used + count - len(freed)
        if (needed := self._pages_used * PAGE) > len(self.tokens):
            most = needed + len(rows) * PAGE * _pages(max(0, self._limit - self._steps - PAGE))
            size = needed if self._static else max(needed, min(2 * len(self.tokens), most))
            self.tokens = _extended(self.tokens, 0, size)
            for layer, stored in self.layers.items():
                self.layers[layer] = tuple(_extended(states, 0, size) for states in stored)
        return torch.cat([freed, torch.arange(first, self._pages_used, device=rows.device)])

    def _unreferenced_pages(self, rows: Tensor) -> Tensor:
        is_history = torch.arange(self.longest, device=rows.device) < self.lengths[rows, None]
        is_free = torch.ones(self._pages_used, dtype=torch.bool, device=rows.device)
        is_free[self.table[rows, : self.longest][is_history] // PAGE] = False
        return is_free.nonzero()[:, 0]
