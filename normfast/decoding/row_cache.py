"""A KV cache that can be handed to transformers, and taken back, without a copy.

transformers keeps a layer's keys as one [rows, heads, length, dim] tensor, which pages cannot back.
So here each row has its own run of slots, with room to grow, and that tensor is a view of them.
"""

import os
import threading
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from normfast.decoding.cache import Cache, Shared, States, extended, shared_prefixes
from normfast.models import internals

_FIRST_STEPS = 128  # the room that a call needs at its start
_SPARE_SLOTS = 256  # the least room that a new buffer has beyond that
_adopting = threading.Lock()  # of two threads with one tensor, the second must find it shared


def _after_fork() -> None:
    if _adopting.locked():  # by a thread that the child does not have
        _adopting.release()


os.register_at_fork(after_in_child=_after_fork)


def _view(slots: Tensor, rows: int, start: int, end: int) -> Tensor:
    """Return these columns of [rows * capacity, H, D] slots, as [rows, H, end - start, D]."""
    return slots.view(rows, -1, *slots.shape[1:])[:, start:end].transpose(1, 2)


def _own_slots(states: Tensor, end: int) -> Tensor | None:
    """Return the slots of which `states` is a `_view` up to `end`, if nothing else can see them."""
    rows, heads, length, dim = states.shape
    spare = states.untyped_storage().nbytes() % (states.itemsize * rows * heads * dim)
    is_locked = states.is_inference() and not torch.is_inference_mode_enabled()
    if spare or is_locked or states.requires_grad or internals.shares_storage(states):
        return None
    slots = states.new_empty(0).set_(states.untyped_storage()).view(-1, heads, dim)
    return slots if _view(slots, rows, end - length, end).is_set_to(states) else None


class RowCache(Cache):
    """Column c of transformers' row r is the slot `r * capacity + c`. The table skips padding.

    Args:
        prompts: each row's tokens, without padding. Those of the past may be any ids.
        mask: [R, T] on the CPU, which is true in the columns of those tokens.
        past: how many columns have been read already.
        history: each layer's keys and values up to `past`, as [R, H, length, D]. A sliding layer
            has only the last columns. Nothing that they show is changed.
        static: as for `PagedCache`.
    """

    def __init__(
        self,
        prompts: Sequence[Sequence[int]],
        mask: Tensor,
        new_tokens: int,
        device: torch.device,
        *,
        past: int = 0,
        history: Sequence[States] = (),
        static: bool = False,
    ) -> None:
        super().__init__(list(map(len, prompts)), new_tokens, device)
        self._mask, self._past, rows = mask, past, len(mask)
        needed = mask.shape[1] + min(new_tokens, _FIRST_STEPS)
        with _adopting:
            self._capacity = self._adopt(history, needed) or self._copy(history, needed)
        self._reserved_steps = self._capacity - mask.shape[1]

        known = mask[:, :past].sum(1).tolist()
        alone = (Shared(row, row, count) for row, count in enumerate(known))
        shares = list(alone if past else shared_prefixes(prompts, static))
        self._plan_reading(shares, 1)
        table, tokens = self._own_table().numpy(), np.zeros(rows * self._capacity, dtype=np.int64)
        for row, source, count in shares:
            tokens[table[row, : len(prompts[row])]] = prompts[row]
            table[row, :count] = table[source, :count]
        self.table, self.tokens = (torch.from_numpy(x).to(device) for x in (table, tokens))

    def _with_room(self, needed: int) -> int:
        """Add half as much again, so that a growing chat is copied only a few times in all."""
        return needed + max(1, needed // 2, _SPARE_SLOTS // len(self._mask))

    def _adopt(self, history: Sequence[States], needed: int) -> int | None:
        """Go on in the buffers of `history` and return their capacity, if they all allow it."""
        layers = [[_own_slots(x, self._past) for x in layer] for layer in history]
        sizes = {0 if x is None else len(x) // len(self._mask) for layer in layers for x in layer}
        if len(sizes) != 1 or min(sizes) < needed:
            return None
        self._unclaimed = [tuple(x for x in layer if x is not None) for layer in layers]
        return min(sizes)

    def _copy(self, history: Sequence[States], needed: int) -> int:
        capacity, rows = self._with_room(needed), len(self._mask)

        def copied(states: Tensor) -> Tensor:
            _, heads, length, dim = states.shape
            slots = states.new_empty(rows * capacity, heads, dim)
            _view(slots, rows, 0, self._past - length).zero_()
            _view(slots, rows, self._past - length, self._past).copy_(states)
            return slots

        self._unclaimed = [tuple(map(copied, layer)) for layer in history]
        return capacity

    def _own_table(self) -> Tensor:
        """Return, on the CPU, the table that the rows would have if they shared no slot."""
        is_used = functional.pad(self._mask, (0, self._reserved_steps), value=True)
        columns = is_used.logical_not().argsort(stable=True)  # padding goes last
        return columns + self._capacity * torch.arange(len(columns), device="cpu")[:, None]

    def _reserve(self, rows: Tensor) -> None:
        old, new = self._capacity, self._with_room(self._capacity)

        def grown(slots: Tensor) -> Tensor:
            larger = slots.new_empty(len(slots) // old * new, *slots.shape[1:])
            larger.unflatten(0, (-1, new))[:, :old] = slots.unflatten(0, (-1, old))
            return larger

        ends = self._prompt_lengths[:, None] + self._reserved_steps
        moved = extended(self.table // old * new + self.table % old, 1, new)
        self._capacity, self._reserved_steps = new, self._reserved_steps + new - old
        is_old = torch.arange(new, device=rows.device) < ends
        self.table = moved.where(is_old, self._own_table().to(rows.device))
        self.tokens = grown(self.tokens)
        self._move_layers(grown)

    def views(self) -> list[States]:
        """Return each layer's keys and values as transformers keeps them. This ends the cache."""
        rows, device = len(self._mask), self.table.device
        own, table = self._own_table(), self.table.cpu()
        is_history = torch.arange(self._capacity, device="cpu") < self.lengths.cpu()[:, None]
        is_borrowed = is_history & (table != own) & (own % self._capacity >= self._past)
        targets, sources = own[is_borrowed].to(device), table[is_borrowed].to(device)
        # Padding is masked, but a NaN in it would still spread.
        padded, columns = self._mask[:, self._past :].logical_not().nonzero().T
        padding = (padded * self._capacity + self._past + columns).to(device)
        for slots in (x for layer in self.layers.values() for x in layer):
            if len(targets):
                slots[targets] = slots[sources]
            if len(padding):
                slots.index_fill_(0, padding, 0)
        end = self._mask.shape[1] + self._steps
        return [tuple(_view(x, rows, 0, end) for x in layer) for layer in self.layers.values()]
