"""A batch of rows that are being decoded, and the one loop that advances it."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Move(NamedTuple):
    """What each of a batch's R rows does next."""

    tokens: Tensor  # [R]
    going: Tensor | None = None  # [R]: false for a row whose logits are no longer needed
    parents: Tensor | None = None  # [R]: the row whose history each continues, if not its own


class Batch(ABC):
    """R rows, with each prompt's samples or beams together. Each way of running has a subclass.

    Attributes:
        rows: the rows that are still computed, in order. Logits have one row for each of them.
        static: finished rows stay in the batch. On a GPU each size of batch needs a CUDA graph of
            its own, which one call does not repay.
    """

    def __init__(
        self, size: int, device: torch.device, static: bool, positions: int | None
    ) -> None:
        """`positions` is the size of the model's position table, if it has one."""
        self.size, self.rows = size, torch.arange(size, device=device)
        self.static, self._positions = static, positions

    @abstractmethod
    def prefill(self) -> Tensor:
        """Read the prompts, and return the [R, V] logits of each row's first new token."""

    @abstractmethod
    def reorder(self, parents: Tensor) -> None:
        """Make each of `rows` continue the history of its entry in the [R] `parents`."""

    @abstractmethod
    def _extend(self, tokens: Tensor) -> Tensor:
        """Give each of `rows` its token, and return their next logits."""

    def keep(self, rows: Tensor) -> None:
        """Retire all the rows but these."""
        self.rows = rows

    def close(self) -> None:  # noqa: B027
        """Do what is left to do once the last token has been chosen."""

    def decode_one_token(self, move: Move) -> Tensor:
        """Retire the rows that have finished, and return the next logits of the others."""
        if move.going is not None and not self.static:
            self.keep(self.rows[move.going.to(self.rows.device)[self.rows]])
        if move.parents is not None:
            self.reorder(move.parents)
        return self._extend(self.select(move.tokens))

    def select(self, values: Tensor) -> Tensor:
        """Return the values of `rows`, from those of all R."""
        return values if self.rows.shape[0] == self.size else values[self.rows]

    def spread(self, values: Tensor) -> Tensor:
        """Put the values of `rows` in their places among all R, with zeros for retired rows."""
        if self.rows.shape[0] == self.size:
            return values
        return values.new_zeros(self.size, *values.shape[1:]).index_copy_(0, self.rows, values)

    def _require_positions(self, bound: int, longest: Callable[[], int]) -> None:
        """Refuse a row past the position table. `longest` is asked only if `bound` is past it."""
        if self._positions and bound > self._positions and (length := longest()) > self._positions:
            raise ValueError(
                f"a sequence has reached {length} tokens, and the model has only "
                f"{self._positions} positions: shorten the prompt or lower max_new_tokens"
            )


@torch.no_grad()
def decode(batch: Batch, choose: Callable[[int, Tensor], Move | None]) -> None:
    """Follow `choose(step, logits)`, which may overwrite the logits, until it returns None."""
    logits = batch.prefill()
    for step in itertools.count():
        if (move := choose(step, logits)) is None:
            return batch.close()
        logits = batch.decode_one_token(move)
