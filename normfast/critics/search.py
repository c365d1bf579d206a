"""Learning to Write's stochastic top-k beam search."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from normfast.critics.committee import Committee
from normfast.critics.critic import Candidates, Rows, State, padded
from normfast.critics.learned import Learned
from normfast.decoding.beams import DEAD, BeamSearch
from normfast.ops.philox import exponentials, race_words

BEAMS, PROPOSALS, TEMPERATURE, MAX_NEW_TOKENS = 10, 10, 1.8, 150


class Hearing:
    """A committee during one search: its critics' states for each of B × `beams` rows."""

    def __init__(
        self, committee: Committee, contexts: Rows, beams: int, device: torch.device
    ) -> None:
        self._seats = [(x, committee.critics[name]) for name, x in committee.weights.items() if x]
        own = padded(contexts, "left", device)
        self._contexts = own.repeat_interleave(beams, 0)
        self._memo: dict[Any, Any] = {}
        self._states: list[State] = []
        for _, critic in self._seats:
            if isinstance(critic, Learned):
                critic.to(device)
            self._states.append(tuple(x.repeat_interleave(beams, 0) for x in critic.start(own)))

    def score(self, written: Tensor, tokens: Tensor, live: Tensor, ended: Tensor) -> Tensor:
        """[R, K]: the weighted sum for the fields of `Candidates`. `keep` must follow."""
        candidates = Candidates(
            contexts=self._contexts,
            written=written,
            tokens=tokens,
            live=live,
            ended=ended,
            memo=self._memo,
        )
        total = torch.zeros(tokens.shape, device=tokens.device)
        for seat, (weight, critic) in enumerate(self._seats):
            scores, self._states[seat] = critic.extend(self._states[seat], candidates)
            total += weight * scores
        return total

    def keep(self, places: Tensor) -> None:
        """The [R] new beams are at these places among the R × K candidates."""
        self._states = [tuple(x.flatten(0, 1)[places] for x in state) for state in self._states]


class CommitteeSearch:
    """Chooses the beams of a `BeamSearch`, whose scores are then f and not log P alone."""

    def __init__(
        self, search: BeamSearch, committee: Committee, contexts: Rows, temperature: float
    ) -> None:
        self._search, self._temperature = search, temperature
        self.logprobs = search.running.scores.flatten()  # [R]: log P of each beam
        beams = search.running.scores.shape[1]
        self._hearing = Hearing(committee, contexts, beams, self.logprobs.device)

    def advance(
        self, logprobs: Tensor, tokens: Tensor, has_ended: Callable[[Tensor], Tensor], seeds: Tensor
    ) -> None:
        """Score each beam's [R, K] proposals, and draw the next beams with [B] `seeds`.

        `has_ended` takes [N, T] sequences. The draw is without replacement, in proportion to
        exp(f / temperature), which is the order of f less temperature × log Exp(1).
        """
        search, running = self._search, self._search.running
        (prompts, beams), step = running.scores.shape, running.origins.shape[-1]
        places = torch.arange(tokens.numel(), device=tokens.device).view(prompts, -1)
        parents = places // tokens.shape[1] % beams
        candidates = search.extend(logprobs.view_as(places), parents, tokens.view_as(places))
        ended = has_ended(candidates.tokens.flatten(0, 1)).view_as(tokens)
        live = (logprobs > DEAD / 2) & search.open.repeat_interleave(beams)[:, None]
        written = running.tokens.flatten(0, 1)[:, running.tokens.shape[-1] - step :]
        f = (logprobs + self._hearing.score(written, tokens, live, ended)).view_as(places)

        luck = exponentials(race_words(seeds, seeds.new_tensor(step), 0, f.shape[1])).log()
        order = (f - self._temperature * luck).argsort(descending=True, stable=True)
        ranked = candidates._replace(scores=f).take(order)
        kept = search.settle(ranked, ended.view_as(f).gather(1, order), in_order=True)
        chosen = places.gather(1, order).gather(1, kept).flatten()
        self.logprobs = (logprobs + ended * DEAD).flatten()[chosen]
        self._hearing.keep(chosen)
