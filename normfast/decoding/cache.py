"""The KV cache, in which a row is a list of slots, and its usual form, which has pages."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from normfast.ops import backend

PAGE = 16  # slots
# The first allocation has room for this many steps, up to this many slots. Later ones double it.
_SPARE_STEPS, _SPARE_SLOTS = 256, 4096
_STATIC_STEPS = 128  # the fewest that a static batch reserves, since growing ends its CUDA graph

States = tuple[Tensor, ...]  # what a layer stores: as a rule, [slots, H, D] keys and values


class Span(NamedTuple):
    """The tokens of a row from position `start` up to `end`."""

    row: int
    start: int
    end: int


class Edit(NamedTuple):
    """A row keeps its prompt and the first `kept` tokens after it, and then gets `tokens`."""

    kept: int
    tokens: Sequence[int]


class Shared(NamedTuple):
    """The first `count` tokens of a prompt are those of the prompt `source`."""

    prompt: int
    source: int
    count: int  # type: ignore[assignment]


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    """Return the length of the longest prefix that two rows have in common."""
    length = min(len(a), len(b))
    differs = np.flatnonzero(np.not_equal(a[:length], b[:length]))
    return int(differs[0]) if len(differs) else length


def shared_prefixes(prompts: Sequence[Sequence[int]], static: bool) -> Iterator[Shared]:
    """Yield each prompt after its source, with the longest prefix that an earlier one has.

    A `static` batch shares only whole pages or whole prompts, since its spans share a launch only
    if they start together.
    """
    order = sorted(range(len(prompts)), key=lambda index: list(prompts[index]))
    yield Shared(order[0], order[0], 0)
    for source, prompt in itertools.pairwise(order):
        count = common_length(prompts[source], prompts[prompt])
        is_cut = static and count < len(prompts[prompt])
        yield Shared(prompt, source, count - count % PAGE if is_cut else count)


def _pages(slots: int) -> int:
    return -(-slots // PAGE)


def extended(tensor: Tensor, dim: int, size: int) -> Tensor:
    """Return a copy of `tensor` that has room for `size` along `dim`."""
    shape = list(tensor.shape)
    shape[dim] = size
    larger = tensor.new_empty(shape)
    larger.narrow(dim, 0, tensor.shape[dim]).copy_(tensor)
    return larger


class Cache(ABC):
    """Row r is the slots `table[r, :lengths[r]]`, so nothing is padded and no token is moved.

    Rows share the slots of a common prefix, and a beam follows its parent by copying that row of
    the table. The slots that a row has reserved for its next tokens follow in its table.

    Attributes:
        tokens: the token in each slot.
        longest: no row is longer, and the host knows it.
        unread: what the model must read of the prompts, in an order in which it can.
        endings: for each row, the index of the span in `unread` that ends its prompt.
        frees_pages: whether a finished row's slots may be given to others.
        before_move: is called before the layers grow, so that what holds their memory can let go.
    """

    table: Tensor
    tokens: Tensor
    unread: list[Span]
    endings: list[int]
    frees_pages = False
    before_move: Callable[[], None] | None = None

    def __init__(self, prompt_lengths: list[int], new_tokens: int, device: torch.device) -> None:
        self.prompt_lengths, self.new_tokens = prompt_lengths, new_tokens
        self.lengths = torch.tensor(prompt_lengths, device=device)
        self.longest = max(prompt_lengths)
        self.layers: dict[Hashable, States] = {}
        self._unclaimed: list[States] = []  # each goes to the next layer that is added
        self._prompt_lengths = self.lengths.clone()
        self._steps = self._reserved_steps = 0  # tokens after the prompt, in the furthest row

    @abstractmethod
    def _reserve(self, rows: Tensor) -> None:
        """Give each of `rows` the slots for more steps. Any other row has ended for good."""

    def _plan_reading(self, shares: Sequence[Shared], samples: int) -> None:
        """Set `unread` and `endings`, for prompts of which each has `samples` rows."""
        self.unread, endings = [], {}
        for prompt, source, count in shares:
            if count < (length := self.prompt_lengths[prompt * samples]):
                endings[prompt] = len(self.unread)
                self.unread.append(Span(prompt * samples, count, length))
            else:
                endings[prompt] = endings[source]
        self.endings = [endings[row // samples] for row in range(len(self.prompt_lengths))]

    def _new_states(self, like: Tensor, shape: Sequence[int]) -> Tensor:
        empty, slots = backend.select(like.device).empty, len(self.tokens)
        return empty(like, slots, math.prod(shape)).view(slots, *shape)

    def add_layer(self, layer: Hashable, like: Tensor, *shapes: Sequence[int]) -> None:
        """Make room in every slot for a state of each of `shapes`, in the dtype of `like`."""
        if not self._unclaimed:
            self.layers[layer] = tuple(self._new_states(like, shape) for shape in shapes)
            return
        self.layers[layer] = stored = self._unclaimed.pop(0)
        found = [(*x.shape[1:], x.dtype) for x in stored]
        if found != (wanted := [(*shape, like.dtype) for shape in shapes]):
            raise ValueError(
                f"the cache is not this model's: its heads are {found[0]}, and not {wanted[0]}"
            )

    def states(self, like: Sequence[States] = ()) -> list[States]:
        """Return what each layer stores. If there is no layer yet, make some `like` those."""
        if not self.layers and not self._unclaimed:
            self._unclaimed = [tuple(self._new_states(x, x.shape[1:]) for x in xs) for xs in like]
        return [*self.layers.values(), *self._unclaimed]

    def write(self, layer: Hashable, slots: Tensor, *states: Tensor) -> States:
        """Store each of the [N, ...] `states` at [N] `slots`, and return all that the layer has."""
        if layer not in self.layers:
            self.add_layer(layer, states[0], *(x.shape[1:] for x in states))
        for stored, new in zip(self.layers[layer], states, strict=True):
            stored.index_copy_(0, slots, new)
        return self.layers[layer]

    def _move_layers(self, grown: Callable[[Tensor], Tensor]) -> None:
        """Replace a layer at a time, so that the old and the new cache are never both whole."""
        if self.before_move is not None:
            self.before_move()
        for layer, stored in self.layers.items():
            self.layers[layer] = tuple(map(grown, stored))

    def follow(self, rows: Tensor, parents: Tensor) -> None:
        """Give each of `rows` the history of its parent, a row of equal length."""
        is_history = (
            torch.arange(self.table.shape[1], device=rows.device) < self.lengths[rows, None]
        )
        self.table[rows] = self.table[parents].where(is_history, self.table[rows])

    def reserve(self, rows: Tensor, steps: int) -> None:
        """Give each of `rows` slots for `steps` tokens after its prompt. Other rows have ended."""
        while self._reserved_steps < steps:
            self._reserve(rows)

    def _reach(self, steps: int) -> None:
        self.longest, self._steps = self.longest + steps - self._steps, steps

    def append(self, rows: Tensor, tokens: Tensor) -> None:
        """Give each of `rows` one more token. Any other row has ended for good."""
        self.reserve(rows, self._steps + 1)
        if rows.shape == self.lengths.shape:  # indexing costs a small model's step too much
            self.tokens.index_copy_(0, self.table.gather(1, self.lengths[:, None])[:, 0], tokens)
            self.lengths += 1
        else:
            self.tokens[self.table[rows, self.lengths[rows]]] = tokens
            self.lengths[rows] += 1
        self._reach(self._steps + 1)

    def edit(self, rows: Tensor, edits: Mapping[int, Edit]) -> list[Span]:
        """Cut some of the live `rows` back and extend them, and return the spans that are new."""
        steps = max(self._steps, *(kept + len(tokens) for kept, tokens in edits.values()))
        self.reserve(rows, steps)
        self._reach(steps)
        spans, places = [], []
        for row, (kept, tokens) in edits.items():
            start = self.prompt_lengths[row] + kept
            spans.append(Span(row, start, start + len(tokens)))
            places += [(row, start + i, token) for i, token in enumerate(tokens)]
        owners, positions, ids = rows.new_tensor(places).T
        self.tokens[self.table[owners, positions]] = ids
        edited, _, ends = rows.new_tensor(spans).T
        self.lengths[edited] = ends
        return spans

    def cut(self, rows: Tensor, steps: int) -> None:
        """Leave each of `rows` with its prompt and the first `steps` tokens after it."""
        self.lengths[rows] = self._prompt_lengths[rows] + steps
        self._reach(steps)


class PagedCache(Cache):
    """New tokens go to pages that their row has reserved. A page is free again once no live row
    refers to it.

    Args:
        prompts: token ids. Each has `samples` consecutive rows.
        new_tokens: the most that a row will be given. It only caps what is reserved.
        static: every row lives to the end, and there must be no host sync.
        share: store a common prefix once. It must be off if tokens alone do not decide the keys.
    """

    def __init__(
        self,
        prompts: Sequence[Sequence[int]],
        samples: int,
        new_tokens: int,
        device: torch.device,
        *,
        static: bool = False,
        share: bool = True,
    ) -> None:
        super().__init__([len(x) for x in prompts for _ in range(samples)], new_tokens, device)
        self.frees_pages, self._static = not static, static
        alone = (Shared(i, i, 0) for i in range(len(prompts)))
        shares = list(shared_prefixes(prompts, static) if share else alone)
        self._plan_reading(shares, samples)

        steps = PAGE * _pages(min(new_tokens, _STATIC_STEPS if static else _SPARE_STEPS))
        table = np.zeros((len(prompts), self.longest + steps), dtype=np.int64)
        ids: list[int] = []
        for prompt, source, count in shares:
            own = prompts[prompt][count:]
            table[prompt, :count] = table[source, :count]
            table[prompt, count : count + len(own)] = np.arange(len(ids), len(ids) + len(own))
            ids += own
        self.table = torch.from_numpy(table.repeat(samples, 0)).to(device)
        self._pages_used = _pages(len(ids))  # no later page has been handed out
        spare = len(self.table) * steps
        self.tokens = self.table.new_empty(
            PAGE * self._pages_used + (spare if static else min(spare, _SPARE_SLOTS))
        )
        self.tokens[: len(ids)] = self.table.new_tensor(ids)

    def _reserve(self, rows: Tensor) -> None:
        done = self._reserved_steps
        wanted = max(_STATIC_STEPS, done) if self._static else PAGE
        each = _pages(max(1, min(wanted, self.new_tokens - done)))
        pages = self._allocate(rows, len(rows) * each)
        if (width := self.longest - self._steps + done + each * PAGE) > self.table.shape[1]:
            later = 0 if self._static else min(done, max(0, self.new_tokens - done))
            self.table = extended(self.table, 1, width + later)
        slots = pages.view(len(rows), each, 1) * PAGE + torch.arange(PAGE, device=rows.device)
        steps = torch.arange(done, done + each * PAGE, device=rows.device)
        self.table[rows[:, None], self._prompt_lengths[rows, None] + steps] = slots.flatten(1)
        self._reserved_steps += each * PAGE

    def _allocate(self, rows: Tensor, count: int) -> Tensor:
        """Return `count` pages to which none of `rows` refers, and grow if there are too few."""
        freed = self._unreferenced_pages(rows)[:count] if self.frees_pages else rows[:0]
        first, self._pages_used = self._pages_used, self._pages_used + count - len(freed)
        if (needed := self._pages_used * PAGE) > len(self.tokens):
            later = max(0, self.new_tokens - self._reserved_steps - PAGE)
            most = needed + len(rows) * PAGE * _pages(later)
            size = needed if self._static else max(needed, min(2 * len(self.tokens), most))
            self.tokens = extended(self.tokens, 0, size)
            self._move_layers(lambda states: extended(states, 0, size))
        return torch.cat([freed, torch.arange(first, self._pages_used, device=rows.device)])

    def _unreferenced_pages(self, rows: Tensor) -> Tensor:
        ends = self._prompt_lengths[rows, None] + self._reserved_steps
        is_taken = torch.arange(self.table.shape[1], device=rows.device) < ends
        is_free = torch.ones(self._pages_used, dtype=torch.bool, device=rows.device)
        is_free[self.table[rows][is_taken] // PAGE] = False
        return is_free.nonzero()[:, 0]
