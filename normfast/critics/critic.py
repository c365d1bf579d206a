"""What a committee asks of a critic."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

PAD = -1

Rows = Sequence[Sequence[int]]
State = tuple[Tensor, ...]  # each has a row for each beam, so it follows a beam by indexing


def padded(rows: Rows, side: str, device: torch.device) -> Tensor:
    """Pad rows of ids into an [N, L] tensor, with at least one column."""
    tensors = [torch.tensor(row or [PAD], dtype=torch.int64) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=PAD, padding_side=side).to(device)


@dataclass(frozen=True, kw_only=True)
class Candidates:
    """K ways to extend each of R beams by a token."""

    contexts: Tensor  # [R, L], padded on the left
    written: Tensor  # [R, T]
    tokens: Tensor  # [R, K]
    live: Tensor  # [R, K]: the scores of the others do not matter
    ended: Tensor  # [R, K]
    memo: dict[Any, Any]  # lasts for one search


class Critic(Protocol):
    def judge(self, contexts: Rows, continuations: Rows) -> Tensor:
        """Return [N] scores of whole continuations, on the CPU. Higher is better."""

    def start(self, contexts: Tensor) -> State:
        """Return the state after [B, L] contexts, which are padded on the left."""

    def extend(self, state: State, candidates: Candidates) -> tuple[Tensor, State]:
        """Return [R, K] scores, and each candidate's state, as [R, K, ...]."""
