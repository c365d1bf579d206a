"""Rows in the course of being decoded, and the one loop that advances them."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from normfast.decoding.attention import Sequences, Step
from normfast.decoding.cache import Cache
from normfast.decoding.decoder import Decoder


class Move(NamedTuple):
    """The rows that go on, and the token that each is given."""

    rows: Tensor
    tokens: Tensor
    parents: Tensor | None = None  # the row whose history each one continues, if not its own


class Batch:
    """A causal model's `samples` rows for each prompt, a prompt's rows together."""

    def __init__(
        self,
        decoder: Decoder,
        prompts: Sequence[Sequence[int]],
        samples: int,
        new_tokens: int,
        *,
        positions: int | None = None,
        packed: bool = True,
    ) -> None:
        """`positions` is the size of the model's position table, if it has one.

        Unless `packed`, each prompt is read by itself, so that hooks see one sequence at a time.
        """
        self.cache = Cache(prompts, samples, new_tokens, decoder.device)
        self._decoder, self._samples = decoder, samples
        self._positions, self._packed = positions, packed

    def prefill(self) -> Tensor:
        """Read each prompt once, and return the first logits of all its rows."""
        cache, logits = self.cache, []
        self._require_room(cache.lengths)
        firsts = torch.arange(0, len(cache.table), self._samples, device=cache.table.device)
        for rows in firsts.split(len(firsts) if self._packed else 1):
            layout = Sequences(cache.table[rows], cache.lengths[rows], cache)
            last = cache.lengths[rows].cumsum(0) - 1
            logits.append(self._decoder(cache.tokens[layout.slots], layout, wanted=last))
        return torch.cat(logits).repeat_interleave(self._samples, 0)

    def decode_one_token(self, move: Move) -> Tensor:
        """The next logits of `move.rows`."""
        self.cache.append(*move)
        self._require_room(self.cache.lengths[move.rows])
        return self._forward(move)

    def _forward(self, move: Move) -> Tensor:
        return self._decoder(move.tokens, Step(self.cache, move.rows))

    def _require_room(self, lengths: Tensor) -> None:
        if self._positions and (longest := int(lengths.max())) > self._positions:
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
