"""Decoding with drafts, which gives the loop the logits that plain decoding would.

The model reads a row's draft in one pass, and the logits after each token wait in a queue. The loop
chooses every token as it always does, and a row's next logits come from its queue for as long as
the choice is the drafted token. So processors, criteria and streamers see nothing of the drafts.

Whenever one row needs a pass, the others join it, and run further ahead of the loop. For that they
predict what the loop will choose. A wrong prediction only costs them what they had queued.
"""

from collections import deque
from dataclasses import dataclass, field

import torch
from torch import Tensor

from normfast.decoding.batch import Batch
from normfast.decoding.cache import Edit
from normfast.decoding.draft_length import Draft, DraftLength
from normfast.decoding.drafters import Drafter, Predict, Proposal
from normfast.decoding.packed_batch import PackedBatch

_LEAD = 32  # a row that is this many tokens ahead waits, since each holds a row of logits


@dataclass
class _Row:
    line: list[int] = field(default_factory=list)  # the tokens after its prompt, with its draft
    queue: deque[Tensor] = field(default_factory=deque)  # the logits after the last of those
    settled: int = 0  # how many of them the loop has chosen or is predicted to
    proposals: dict[int, Proposal] = field(default_factory=dict)  # by their place in the line

    def replace(self, place: int, token: int) -> None:
        """Make `token` the line's last, at `place`. The model has not read it yet."""
        for _ in range(len(self.line) - place):
            self.queue.pop()
        self.line[place:], self.settled = [token], place + 1
        self.proposals = {at: x for at, x in self.proposals.items() if at <= place}


class DraftedBatch(Batch):
    """Decodes the rows of `target` with drafts of at most `most` tokens."""

    def __init__(self, target: PackedBatch, drafter: Drafter, predict: Predict, most: int) -> None:
        super().__init__(target.size, target.rows.device, static=False, positions=None)
        self._target, self._drafter, self._predict = target, drafter, predict
        self._length = DraftLength(drafter.cost, drafter.acceptance, most, self.rows.is_cpu)
        self._live, self._room = {row: _Row() for row in range(self.size)}, target.room
        self._chosen = 0  # how many tokens the loop has given each row

    def prefill(self) -> Tensor:
        return self._target.prefill()

    def reorder(self, parents: Tensor) -> None:
        raise TypeError("a beam search has no drafts")

    def keep(self, rows: Tensor) -> None:
        super().keep(rows)
        self._live = {row: self._live[row] for row in rows.tolist()}
        self._target.keep(rows)
        self._drafter.keep(list(self._live))

    def close(self) -> None:
        self._target.cache.cut(self.rows, self._chosen)
        self._target.close()
        self._drafter.close()

    def _extend(self, tokens: Tensor) -> Tensor:
        place, unread = self._chosen, []
        self._chosen += 1
        for (index, row), token in zip(self._live.items(), tokens.tolist(), strict=True):
            if (proposal := row.proposals.pop(place, None)) is not None:
                self._length.record(proposal.confidence, proposal.token == token)
            if row.line[place : place + 1] != [token]:
                row.replace(place, token)
                unread.append(index)
            row.settled = max(row.settled, self._chosen)
        if unread:
            self._read(sorted(unread + self._run_ahead(set(unread))))
        return torch.stack([row.queue.popleft() for row in self._live.values()])

    def _run_ahead(self, unread: set[int]) -> list[int]:
        """End each other row where its draft is predicted to fail, and return those with room."""
        places = [
            (index, place)
            for index, row in self._live.items()
            if index not in unread and row.settled - self._chosen < _LEAD
            for place in range(row.settled, min(len(row.line) + 1, self._room[index]))
        ]
        if not places:
            return []
        logits = [self._live[index].queue[place - self._chosen] for index, place in places]
        predicted = self._predict(torch.stack(logits), *zip(*places, strict=True))
        ended: list[int] = []
        for (index, place), token in zip(places, predicted, strict=True):
            row = self._live[index]
            if index not in ended[-1:] and row.line[place : place + 1] != [token]:
                row.replace(place, token)
                ended.append(index)
        return ended

    def _read(self, indices: list[int]) -> None:
        """Draft after the last token of each of these rows, and read both."""
        rows = {index: self._live[index] for index in indices}
        if self._length.begin(len(rows)):
            self._draft(rows)
        edits = {index: Edit(x.settled - 1, x.line[x.settled - 1 :]) for index, x in rows.items()}
        logits = self._target.edit(edits, every_token=True)
        counts = [len(edit.tokens) for edit in edits.values()]
        for row, own in zip(rows.values(), logits.split(counts), strict=True):
            row.queue.extend(own)

    def _draft(self, rows: dict[int, _Row]) -> None:
        drafts, length = {index: Draft() for index in rows}, self._length
        for _ in range(length.most):
            lines = {i: rows[i].line for i in drafts if len(rows[i].line) < self._room[i]}
            if not lines:
                return
            growing = {}
            for index, proposal in self._drafter.propose(lines).items():
                row, draft = rows[index], drafts[index]
                row.proposals[len(row.line)] = proposal
                if length.takes(draft, proposal.confidence):
                    row.line.append(proposal.token)
                    if length.wants_more(draft):
                        growing[index] = draft
            drafts = growing
