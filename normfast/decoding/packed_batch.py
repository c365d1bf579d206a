"""A batch in the packed way: reading its prompts, and extending its rows on normfast's KV cache."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from normfast.decoding.batch import Batch
from normfast.decoding.cache import Cache, Edit, Span
from normfast.decoding.layouts import Extend, Step
from normfast.decoding.packed import PackedModel
from normfast.decoding.prefixes import PrefixCache
from normfast.decoding.step_graphs import StepGraphs


class RightPadding(NamedTuple):
    """Rows that end in padding. transformers takes their first logits from their last pad, which
    attends to the prompt but not to itself, and counts their later positions from that pad's.
    """

    rows: Tensor
    tokens: Tensor
    positions: Tensor


@dataclass(frozen=True, kw_only=True)
class Prefill:
    """What is unusual in how a batch's prompts are read.

    Attributes:
        chunk: the most tokens of one forward pass.
        embeddings: [N, width]. The prompts' tokens are then indices of these, and not ids.
        prefixes: supplies the prefixes that it knows, and is given what the batch reads.
    """

    chunk: int | None = None
    embeddings: Tensor | None = None
    right_padding: RightPadding | None = None
    prefixes: PrefixCache | None = None


def _chunks(prompts: Sequence[Span], size: int) -> Iterator[list[Span]]:
    """Group spans into at most `size` tokens. Only a span that is longer than that is cut."""
    chunk: list[Span] = []
    room = size
    for row, first, length in prompts:
        for start in range(first, length, size):
            end = min(start + size, length)
            if end - start > room:
                yield chunk
                chunk, room = [], size
            chunk.append(Span(row, start, end))
            room -= end - start
    yield chunk


def token_count(spans: Iterable[Span]) -> int:
    return sum(end - start for _, start, end in spans)


class PackedBatch(Batch):
    """Decodes the rows of `cache`, whose prompts have not been read yet. `graphs` run its steps."""

    def __init__(
        self,
        model: PackedModel,
        cache: Cache,
        prefill: Prefill | None = None,
        graphs: StepGraphs | None = None,
    ) -> None:
        static = model.device.type != "cpu" and not (graphs and graphs.is_kept)
        super().__init__(len(cache.lengths), model.device, static, model.positions)
        self.cache, self._model, self._prefill = cache, model, prefill or Prefill()
        cache.frees_pages &= not model.kept_blocks
        self._shifts: Tensor | None = None  # each row's last position less its length, if not -1
        self._graphs = graphs

    @property
    def room(self) -> list[int]:
        """How many tokens each row can be given after its prompt. The last token never is."""
        cache, most = self.cache, self.cache.new_tokens - 1
        return [min(most, (self._positions or x + most) - x) for x in cache.prompt_lengths]

    def prefill(self) -> Tensor:
        cache, options, found = self.cache, self._prefill, []
        self._require_positions(cache.longest, lambda: cache.longest)
        if options.prefixes is not None:
            options.prefixes.load(cache)
        tokens = token_count(cache.unread)
        size = min(self._chunk_size(tokens) or tokens, options.chunk or tokens)
        for spans in _chunks(cache.unread, size):
            # A chunk that does not end its prompt has no other span.
            ends_prompts = spans[-1].end == cache.prompt_lengths[spans[-1].row]
            last = self._read(spans, options.embeddings, wanted="last" if ends_prompts else None)
            found += [] if last is None else [last]
        self._remember(span.row for span in cache.unread)
        logits = torch.cat(found)[cache.lengths.new_tensor(cache.endings)]
        if (padding := options.right_padding) is not None:
            logits[padding.rows] = self._read_pads(padding).to(logits.dtype)
        return logits

    def _chunk_size(self, tokens: int) -> int | None:
        return self._model.chunk

    def _inputs(self, tokens: Tensor, embeddings: Tensor | None) -> Tensor:
        return tokens if embeddings is None else embeddings[tokens]

    def _read(
        self, spans: list[Span], embeddings: Tensor | None = None, *, wanted: str | None
    ) -> Tensor | None:
        """Read the spans, and return the logits after the "last" token of each, or after "all"."""
        cache = self.cache
        layout = Extend(cache.table, spans, cache)
        last = cache.lengths.new_tensor([span.end - span.start for span in spans]).cumsum(0) - 1
        inputs = self._inputs(cache.tokens[layout.slots], embeddings)
        logits = self._model(inputs, layout, wanted=None if wanted == "all" else last)
        return logits if wanted else None

    def _read_pads(self, padding: RightPadding) -> Tensor:
        """Return the logits after the pads, whose keys go where the first new token's will."""
        cache, (rows, tokens, positions) = self.cache, padding
        cache.reserve(self.rows, 1)
        lengths = cache.lengths[rows]
        self._shifts = torch.full_like(cache.lengths, -1).index_copy_(0, rows, positions - lengths)
        inputs = self._inputs(tokens, self._prefill.embeddings)
        table = cache.table[rows]
        return self._forward(inputs, table, lengths, positions, cache.table[rows, lengths])

    def _remember(self, rows: Iterable[int]) -> None:
        if self._prefill.prefixes is not None:
            self._prefill.prefixes.store(self.cache, rows)

    def keep(self, rows: Tensor) -> None:
        may_lose_rows = self.cache.frees_pages and len(rows) < len(self.rows)
        if self._prefill.prefixes is not None and may_lose_rows:
            self._remember(sorted(set(self.rows.tolist()) - set(rows.tolist())))
        super().keep(rows)

    def close(self) -> None:
        if self._prefill.prefixes is not None:
            self._remember(self.rows.tolist() if self.cache.frees_pages else range(self.size))

    def reorder(self, parents: Tensor) -> None:
        self.cache.follow(self.rows, self.select(parents))

    def edit(self, edits: Mapping[int, Edit], *, every_token: bool) -> Tensor:
        """Cut these rows back and extend them, in order. Return the logits after each row's last
        token, or after every token that is new.
        """
        spans = self.cache.edit(self.rows, edits)
        if token_count(spans) == len(spans) == len(self.rows):
            return self._step(self.rows.new_tensor([edit.tokens[0] for edit in edits.values()]))
        self._require_positions(self.cache.longest, lambda: max(span.end for span in spans))
        logits = self._read(spans, wanted="all" if every_token else "last")
        assert logits is not None
        return logits

    def _extend(self, tokens: Tensor) -> Tensor:
        self.cache.append(self.rows, tokens)
        return self._step(tokens)

    def _step(self, tokens: Tensor) -> Tensor:
        """Return the logits after `tokens`, which the cache has at the ends of `rows`."""
        cache, shifts = self.cache, self._shifts
        ends = cache.lengths if shifts is None else cache.lengths + shifts + 1  # of the positions
        self._require_positions(cache.longest, lambda: int(ends[self.rows].max()))
        table, lengths = map(self.select, (cache.table[:, : cache.longest], cache.lengths))
        positions = () if shifts is None else (self.select(ends) - 1,)
        step = self._forward if self._graphs is None else partial(self._graphs, cache)
        return step(tokens, table, lengths, *positions)

    def _forward(
        self,
        tokens: Tensor,
        table: Tensor,
        lengths: Tensor,
        positions: Tensor | None = None,
        slots: Tensor | None = None,
    ) -> Tensor:
        """Return the logits after one token in each of these rows, with the layout of `Step`."""
        return self._model(tokens, Step(self.cache, table, lengths, positions, slots))
