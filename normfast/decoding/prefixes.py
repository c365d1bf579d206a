"""The keys and values that a frozen model keeps between calls, so that no prefix is read twice."""

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from normfast.decoding.cache import Cache, Span, States, extended

CACHE_BYTES = 1 << 30
_NODE_BYTES = 256  # what Python takes for a token's entry in the tree, rounded up
_ROOT = -1

_Node = tuple[int, int]  # the slot of the token before, and a token's key


def _copy(sources: Sequence[States], at: Tensor, targets: Sequence[States], to: Tensor) -> None:
    for source, target in zip(sources, targets, strict=True):
        for old, new in zip(source, target, strict=True):
            new.index_copy_(0, to, old.index_select(0, at))


class PrefixCache:
    """A prefix tree with a slot for each token, within a `budget` of bytes. Threads may share it.

    A token always counts as used after those that follow it, so the least recently used is a leaf.
    Calls copy what they need, and so never wait for one another's slots.

    Args:
        embeddings: the model's [V, width] tables of tokens. One row of these is often written
            alone, which a sample of the weights misses. So a token's key has a value of its row.
    """

    def __init__(self, budget: int, embeddings: Sequence[Tensor] = ()) -> None:
        self._embeddings = embeddings
        self._budget, self._lock = budget, threading.Lock()
        self._nodes: OrderedDict[_Node, int] = OrderedDict()  # to their slots
        self._layers: list[States] = []
        _caches.add(self)

    def after_fork(self) -> None:
        """Start afresh if a thread was at work on the tree, since the child has no such thread."""
        if self._lock.locked():
            self._lock, self._nodes, self._layers = threading.Lock(), OrderedDict(), []

    @property
    def nbytes(self) -> int:
        stored = sum(x.nbytes for layer in self._layers for x in layer)
        return stored + _NODE_BYTES * len(self._nodes)

    @torch.no_grad()
    def _keys(self, tokens: Tensor) -> Tensor:
        """Return the key of each slot's token, on the CPU. An unused slot may hold any number."""
        keys = tokens
        for table in self._embeddings:
            values = table[:, 0][tokens.clamp(0, len(table) - 1)]
            keys = keys + (values.float().view(torch.int32).long() << 32)
        return keys.cpu()

    def _path(self, tokens: Iterable[int]) -> list[_Node]:
        """Return the nodes of the longest known prefix, and mark them as used."""
        path, slot = [], _ROOT
        for token in tokens:
            if (slot, token) not in self._nodes:
                break
            path.append((slot, token))
            slot = self._nodes[slot, token]
        for node in reversed(path):
            self._nodes.move_to_end(node)
        return path

    def load(self, cache: Cache) -> None:
        """Fill in what is known of the unread prompts, but for the last token of each."""
        table, tokens = cache.table.cpu(), self._keys(cache.tokens)
        sources: list[int] = []
        targets: list[int] = []
        with self._lock:
            for index, (row, start, end) in enumerate(cache.unread):
                path = self._path(tokens[table[row, : end - 1]].tolist())
                sources += [self._nodes[node] for node in path[start:]]
                targets += table[row, start : len(path)].tolist()
                cache.unread[index] = Span(row, max(start, len(path)), end)
            if sources:
                at, to = cache.table.new_tensor([sources, targets])
                _copy(self._layers, at, cache.states(like=self._layers), to)

    def store(self, cache: Cache, rows: Iterable[int]) -> None:
        """Keep these rows as they are now, in place of what was used least recently."""
        table, tokens = cache.table.cpu(), self._keys(cache.tokens)
        lengths, layers = cache.lengths.tolist(), cache.states()
        capacity = self._budget // (_NODE_BYTES + sum(x[0].nbytes for xs in layers for x in xs))
        with self._lock:
            try:
                sources: dict[int, int] = {}
                for row in rows:
                    slots = table[row, : min(lengths[row], capacity)]
                    added = self._add(tokens[slots].tolist(), capacity)
                    sources |= zip(added, slots[len(slots) - len(added) :].tolist(), strict=True)
                if sources:
                    self._grow(layers, capacity)
                    to, at = cache.table.new_tensor([list(sources), list(sources.values())])
                    _copy(layers, at, self._layers, to)
            except BaseException:  # such as Ctrl-C, after which a node might lack its keys
                self._nodes, self._layers = OrderedDict(), []
                raise

    def _add(self, tokens: list[int], capacity: int) -> list[int]:
        """Add a row to the tree, and return the slots of its tokens that are new."""
        path, nodes = self._path(tokens), self._nodes
        slots = [nodes[path[-1]] if path else _ROOT]
        for token in tokens[len(path) :]:
            slot = len(nodes) if len(nodes) < capacity else nodes.popitem(last=False)[1]
            nodes[slots[-1], token] = slot
            slots.append(slot)
        self._path(tokens)
        return slots[1:]

    @torch.inference_mode(False)  # a later call may run outside that mode
    def _grow(self, like: Sequence[States], capacity: int) -> None:
        if not self._layers:
            self._layers = [tuple(x.new_empty(0, *x.shape[1:]) for x in layer) for layer in like]
        if len(self._layers[0][0]) < len(self._nodes):
            size = min(2 * len(self._nodes), capacity)
            for index, layer in enumerate(self._layers):
                self._layers[index] = tuple(extended(x, 0, size) for x in layer)


_caches: weakref.WeakSet[PrefixCache] = weakref.WeakSet()


def _after_fork() -> None:
    for cache in _caches:
        cache.after_fork()


os.register_at_fork(after_in_child=_after_fork)
