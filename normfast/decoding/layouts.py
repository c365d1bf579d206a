"""Layouts, which tell attention which of a batch's unpadded tokens belong together.

Every other layer treats each token by itself, and needs only the tokens' positions.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from normfast.decoding.attention import causal_attention
from normfast.decoding.cache import Cache, Span
from normfast.ops import backend
from normfast.ops.reference import Scoring


def by_token(states: Tensor) -> Tensor:
    """Turn [1, heads, tokens, dim] states into [tokens, heads, dim]."""
    return states[0].transpose(0, 1)


class Layout(Protocol):
    positions: Tensor  # [B, T], in the shape in which the model is given its tokens
    slots: Tensor  # [B * T]

    @property
    def cache(self) -> Cache | None: ...

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        """Return [B, T, H, D], from [B, H, T, D] queries and [B, H_kv, T, D] keys and values."""


def _select(states: Tensor, index: Tensor | None) -> Tensor:
    return states if index is None else states.index_select(0, index)


class Extend:
    """Each span's tokens attend to their row so far. The model is given them all as [1, N].

    A prompt, a chunk of a long prompt and a completion after a shared prompt are all spans. Spans
    of one shape share a call of attention, so on a CPU nothing is padded.

    Args:
        table: the slots of each row.
        cache: holds the rows' earlier tokens, and is given the new ones. Without it the result is
            differentiable, and slot i must be the i-th token of the spans.
    """

    def __init__(self, table: Tensor, spans: Sequence[Span], cache: Cache | None = None) -> None:
        rows, starts, ends = torch.tensor(spans, device="cpu").T
        counts = ends - starts
        firsts = counts.cumsum(0) - counts  # each span's place among the N tokens
        owners = torch.repeat_interleave(counts)  # each token's span
        offsets = torch.arange(len(owners), device="cpu") - firsts[owners]

        groups = defaultdict(list)
        for index, (_, start, end) in enumerate(spans):
            # A GPU pays for launches, so there spans within a power of two share one, padded
            # to the longest. Padding repeats the last token, after all those whose output is used.
            kind = end - start if table.is_cpu else (end - start - 1).bit_length()
            groups[start, kind].append(index)
        queries, keys, places, done = [], [], torch.empty_like(firsts), 0
        for (start, _), listed in groups.items():
            size = max(spans[index].end for index in listed) - start
            members = rows.new_tensor(listed)[:, None]
            columns = torch.arange(start + size, device="cpu").minimum(ends[members] - 1)
            queries.append((firsts[members] + columns[:, start:] - start).flatten())
            keys.append((rows[members] * table.shape[1] + columns).flatten())
            places[listed] = done + size * torch.arange(len(listed), device="cpu")
            done += size * len(listed)

        device = table.device
        self.cache, self.positions = cache, (starts[owners] + offsets).to(device)[None]
        self.slots = table[rows[owners].to(device), self.positions[0]]
        self._most = int(counts.max())
        self._spans = None
        if cache is not None:
            self._spans = table[rows.to(device)], ends.to(device), counts.to(device)
        order = torch.cat(queries)
        is_in_order = torch.equal(order, torch.arange(len(owners), device="cpu"))
        self._queries = None if is_in_order else order.to(device)
        self._outputs = None if self._queries is None else (places[owners] + offsets).to(device)
        # If every span starts its row, the keys are those of the spans' own tokens.
        self._earlier = table.flatten()[torch.cat(keys).to(device)] if starts.any() else None
        self._group_rows = list(map(len, groups.values()))
        self._query_counts, self._key_counts = list(map(len, queries)), list(map(len, keys))

    def _grouped(self, states: Tensor, index: Tensor | None, counts: list[int]) -> list[Tensor]:
        parts = zip(_select(states, index).split(counts), self._group_rows, strict=True)
        return [part.unflatten(0, (rows, -1)).transpose(1, 2) for part, rows in parts]

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        q, k, v = map(by_token, (q, k, v))
        stored = (k, v) if self.cache is None else self.cache.write(layer, self.slots, k, v)
        kernels = backend.select(q.device)
        if self._spans is not None and kernels.prefers_span_attention(k.dtype, self._most):
            keys, values = stored
            return kernels.span_attention(q, keys, values, *self._spans, scoring, self._most)[None]
        sources, index = (
            ((k, v), self._queries) if self._earlier is None else (stored, self._earlier)
        )
        queries = self._grouped(q, self._queries, self._query_counts)
        by_group = (self._grouped(x, index, self._key_counts) for x in sources)
        outputs = [
            causal_attention(q, k, v, scoring).transpose(1, 2).flatten(0, 1)
            for q, k, v in zip(queries, *by_group, strict=True)
        ]
        return _select(outputs[0] if len(outputs) == 1 else torch.cat(outputs), self._outputs)[None]


class Step:
    """The case of `Extend` with one new token in each row. The model is given them as [R, 1].

    It reads the KV cache in place and takes nothing from the host, so a CUDA graph can replay it.
    The [R] `positions` and `slots` of the new tokens are by default the last of their rows'.
    """

    def __init__(
        self,
        cache: Cache,
        table: Tensor,
        lengths: Tensor,
        positions: Tensor | None = None,
        slots: Tensor | None = None,
    ) -> None:
        self.cache, self.table, self.lengths = cache, table, lengths
        last = lengths[:, None] - 1
        self.positions = last if positions is None else positions[:, None]
        self.slots = table.gather(1, last)[:, 0] if slots is None else slots

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        k, v = self.cache.write(layer, self.slots, k[:, :, 0], v[:, :, 0])
        kernels = backend.select(q.device)
        return kernels.attention(q[:, :, 0], k, v, self.table, self.lengths, scoring)[:, None]
