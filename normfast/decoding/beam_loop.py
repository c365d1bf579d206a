"""The one loop of beam search, and the strategies by which it chooses its next beams."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from normfast.decoding.batch import Batch, Move, decode
from normfast.decoding.beams import BeamSearch
from normfast.ops.beam_step import beam_step
from normfast.ops.reference import beam_error
from normfast.ops.sample import sample

_LARGEST = torch.finfo(torch.float32).max

HasEnded = Callable[[Tensor], Tensor]  # from [N, T] sequences to [N] flags


class TokenScores(NamedTuple):
    """The scores of each beam's next token: logits, or log-probabilities if not `normalize`."""

    values: Tensor  # [R, V]
    normalize: bool = True
    banned: Tensor | None = None  # ids that may not come next

    def best(self, beam_scores: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return `beam_step`'s best candidates for each row of [groups, beams] `beam_scores`."""
        values = self.values.unflatten(0, beam_scores.shape)
        return beam_step(values, beam_scores, count, normalize=self.normalize, banned=self.banned)


class BeamStrategy(Protocol):
    def advance(self, search: BeamSearch, scores: TokenScores, has_ended: HasEnded) -> Tensor:
        """Extend and settle `search`, and return the tokens proposed, with -1 for a bad row."""


@dataclass(frozen=True)
class BestBeams:
    """Keeps the likeliest candidates, as transformers does."""

    eos_tokens: int  # how many ids end a text

    def _propose(self, search: BeamSearch, scores: TokenScores, count: int) -> tuple[Tensor, ...]:
        return scores.best(search.running.scores, count)

    def advance(self, search: BeamSearch, scores: TokenScores, has_ended: HasEnded) -> Tensor:
        # There are enough candidates that a whole set of beams is among those that do not end.
        count = max(2, 1 + self.eos_tokens) * search.running.scores.shape[1]
        totals, beams, tokens = self._propose(search, scores, count)
        candidates = search.extend(totals, beams, tokens.clamp(min=0))
        search.settle(candidates, has_ended(candidates.tokens.flatten(0, 1)).view(-1, count))
        return tokens


class SampledBeams(BestBeams):
    """Draws the candidates without replacement. Its scores must be log-probabilities."""

    def _propose(self, search: BeamSearch, scores: TokenScores, count: int) -> tuple[Tensor, ...]:
        so_far, vocab = search.running.scores, scores.values.shape[1]
        totals = (scores.values + so_far.view(-1, 1)).view(len(so_far), -1)
        left, drawn = totals.clamp(min=-_LARGEST), []  # so that something is always left to draw
        for i in range(count):
            drawn.append(sample(left, seeds=search.seeds, step=search.step * count + i)[:, None])
            left.scatter_(1, drawn[-1].clamp(min=0), -torch.inf)
        places = torch.cat(drawn, 1).clamp(min=0)
        ranked, order = totals.gather(1, places).sort(descending=True, stable=True)
        places = places.gather(1, order)
        return ranked, places // vocab, (places % vocab).where(drawn[0] >= 0, -1)


def poll(going: Tensor, tokens: Tensor) -> tuple[int, bool]:
    """Return how many rows go on and whether any token is -1, in a step's one host sync."""
    count, lowest = torch.stack([going.sum(), tokens.min()]).tolist()
    return count, lowest < 0


def search_beams(
    batch: Batch,
    search: BeamSearch,
    strategy: BeamStrategy,
    score: Callable[[Tensor], TokenScores],
    has_ended: HasEnded,
    retire: bool = True,
) -> None:
    """Run `search` to its end.

    Args:
        score: takes the [R, V] logits of all the beams.
        retire: let the beams of a prompt that is settled leave the batch.
    """

    def choose(step: int, logits: Tensor) -> Move | None:
        scores, so_far = score(batch.spread(logits)), search.running.scores
        tokens = strategy.advance(search, scores, has_ended)
        goes_on, failed = poll(search.open, tokens)
        if failed:
            raise beam_error(scores.values.unflatten(0, so_far.shape), so_far, scores.normalize)
        if not goes_on:
            return None
        retires = retire and goes_on < len(so_far)
        going = search.open[:, None].expand(so_far.shape).flatten() if retires else None
        running = search.running
        return Move(running.tokens[..., -1].flatten(), going, running.origins[..., -1].flatten())

    decode(batch, choose)
