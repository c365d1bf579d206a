"""Rows in the course of being decoded, and the one loop that advances them."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from normfast.decoding.attention import Sequences, Step
from normfast.decoding.cache import Cache
from normfast.decoding.decoder import Decoder
from normfast.decoding.graph import Graphed
from normfast.ops import backend


class Move(NamedTuple):
    """The rows that go on, and the token that each is given."""

    rows: Tensor
    tokens: Tensor
    parents: Tensor | None = None  # the row whose history each one continues, if not its own


def _step(decoder: Decoder, cache: Cache, rows: Tensor | None = None) -> Tensor:
    layout = Step(cache, rows)
    return decoder(cache.tokens[layout.slots], layout)


class Batch:
    """A causal model's `samples` rows for each prompt, a prompt's rows together.

    On a CPU a finished row should leave. Elsewhere the batch is `static`: every move is of all the
    rows, since finding the finished ones would cost a sync, and a graph has one shape.
    """

    def __init__(
        self,
        decoder: Decoder,
        prompts: Sequence[Sequence[int]],
        samples: int,
        new_tokens: int,
        *,
        positions: int | None = None,
        read_together: int | None = None,
    ) -> None:
        """`positions` is the size of the model's position table, if it has one.

        `read_together` is the most prompts that one forward pass reads; by default, all.
        """
        self.cache = Cache(prompts, samples, new_tokens, decoder.device)
        self._decoder, self._samples = decoder, samples
        self._positions, self._together = positions, read_together or len(prompts)
        self.static = decoder.device.type != "cpu"
        self._graphs = self.static and backend.candidates(decoder.device) and not decoder.hooked
        self._graph: Graphed | None = None

    def prefill(self) -> Tensor:
        """Read each prompt once, and return the first logits of all its rows."""
        cache, logits = self.cache, []
        self._require_room(slice(None))
        firsts = torch.arange(0, len(cache.table), self._samples, device=cache.table.device)
        for rows in firsts.split(self._together):
            layout = Sequences(cache.table[rows], cache.lengths[rows], cache)
            last = cache.lengths[rows].cumsum(0) - 1
            logits.append(self._decoder(cache.tokens[layout.slots], layout, wanted=last))
        return torch.cat(logits).repeat_interleave(self._samples, 0)

    def decode_one_token(self, move: Move) -> Tensor:
        """The next logits of `move.rows`."""
        table = self.cache.table
        self.cache.append(*move)
        if self.cache.table is not table:  # it has grown, and so moved
            self._graph = None
        self._require_room(move.rows)
        return self._forward(move)

    def _forward(self, move: Move) -> Tensor:
        if not self._graphs:
            return _step(self._decoder, self.cache, move.rows)
        if self._graph is None:
            self._graph = Graphed(partial(_step, self._decoder, self.cache), self._decoder.device)
        return self._graph()

    def _require_room(self, rows: Tensor | slice) -> None:
        if not self._positions or self.cache.longest <= self._positions:
            return
        if (longest := int(self.cache.lengths[rows].max())) > self._positions:
            raise ValueError(
                f"a sequence has reached {longest} tokens, and the model has only "
                f"{self._positions} positions: shorten the prompt or lower max_new_tokens"
            )


@torch.no_grad()
def decode(batch: Batch, choose: Callable[[int, Tensor, Tensor], Move | None]) -> None:
    """Follow `choose(step, rows, logits)`, which may overwrite the logits, until it gives None."""
    logits = batch.prefill()
    rows = torch.arange(len(logits), device=logits.device)
    for step in itertools.count():
        if (move := choose(step, rows, logits)) is None:
            return
        rows, logits = move.rows, batch.decode_one_token(move)
