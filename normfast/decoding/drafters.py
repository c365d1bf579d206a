"""Where drafts come from: an earlier passage of the row, or a smaller model."""

import bisect
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from normfast.decoding.cache import Edit, common_length
from normfast.decoding.packed_batch import PackedBatch

# The token that sampling would choose, from logits, their rows and each token's index in its row.
Predict = Callable[[Tensor, Sequence[int], Sequence[int]], list[int]]


class Proposal(NamedTuple):
    token: int
    confidence: int  # an index into the drafter's `acceptance`


class Drafter(Protocol):
    """Proposes each row's next token.

    Attributes:
        cost: of a proposal, as a share of the cost of the model's own step.
        acceptance: for each level of confidence, the share of its proposals that are expected to
            be accepted before any has been seen.
    """

    cost: float
    acceptance: Sequence[float]

    def propose(self, lines: Mapping[int, list[int]]) -> dict[int, Proposal]:
        """Propose what follows these rows' tokens after their prompts. A row may be left out."""

    def keep(self, rows: list[int]) -> None:
        """Forget all the rows but these."""

    def close(self) -> None: ...


class PromptLookup:
    """Proposes the token that followed the latest earlier occurrence of the row's last tokens.

    A row is a string with a character for each token, so that searching it is one `rfind`.
    """

    cost = 0.0
    acceptance: Sequence[float] = (0.2, 0.4, 0.55, 0.75, 0.9)
    _NGRAMS = (1, 2, 3, 5, 10)  # a longer match is a higher confidence

    def __init__(self, prompts: Sequence[Sequence[int]]) -> None:
        self._prompts = ["".join(map(chr, prompt)) for prompt in prompts]

    def propose(self, lines: Mapping[int, list[int]]) -> dict[int, Proposal]:
        proposals = {}
        for row, line in lines.items():
            text = self._prompts[row] + "".join(map(chr, line))
            for confidence, size in enumerate(self._NGRAMS):
                if size >= len(text) or (place := text.rfind(text[-size:], 0, -1)) < 0:
                    break
                proposals[row] = Proposal(ord(text[place + size]), confidence)
        return proposals

    def keep(self, rows: list[int]) -> None:
        pass

    def close(self) -> None:
        pass


class DraftBatch(NamedTuple):
    batch: PackedBatch
    vocab: int  # the draft model has embeddings for the ids below this


def within(vocab: int, tokens: Sequence[int]) -> list[int]:
    """Put 0 for each id that only the model has, whose head is padded more than its draft's."""
    return [token if token < vocab else 0 for token in tokens]


class DraftModel:
    """Proposes what a smaller model samples with the same seeds, and so by the same Gumbel race.

    Args:
        start: makes its batch. The prompts are read only once a first proposal is wanted.
    """

    acceptance: Sequence[float] = (0.35, 0.5, 0.65, 0.8, 0.93)
    _PROBABILITIES = (0.25, 0.45, 0.65, 0.85)  # of its token, between the levels of confidence

    def __init__(self, start: Callable[[], DraftBatch], predict: Predict, cost: float) -> None:
        self.cost, self._start, self._predict = cost, start, predict
        self._batch: PackedBatch | None = None
        self._vocab = 0
        self._room: list[int] = []  # empty until it has been started
        self._live: list[int] | None = None
        self._read: dict[int, list[int]] = {}

    def _read_prompts(self) -> None:
        batch, self._vocab = self._start()
        self._room = batch.room
        if min(self._room) >= 0:  # or else a prompt is too long for its position table
            batch.prefill()
            self._batch = batch
            self.keep(self._live or list(range(batch.size)))

    def propose(self, lines: Mapping[int, list[int]]) -> dict[int, Proposal]:
        if not self._room:
            self._read_prompts()
        edits = {}
        for row, line in lines.items():
            if len(line) <= self._room[row]:
                kept = common_length(self._read.get(row, []), line[:-1])
                edits[row] = Edit(kept, within(self._vocab, line[kept:]))
                self._read[row] = line.copy()
        if self._batch is None or not edits:
            return {}
        logits = self._batch.edit(edits, every_token=False)
        tokens = self._predict(logits, list(edits), [len(lines[row]) for row in edits])
        chosen = torch.tensor(tokens, device=logits.device)[:, None]
        chances = logits.softmax(-1, dtype=torch.float32).gather(1, chosen)[:, 0].tolist()
        return {
            row: Proposal(token, bisect.bisect(self._PROBABILITIES, chance))
            for row, token, chance in zip(edits, tokens, chances, strict=True)
        }

    def keep(self, rows: list[int]) -> None:
        self._live = rows
        if self._batch is not None:
            self._batch.keep(self._batch.rows.new_tensor(rows))

    def close(self) -> None:
        if self._batch is not None:
            self._batch.close()
