"""Learning to Write's stochastic top-k beam search."""

from typing import Any

import torch
from torch import Tensor

from normfast.critics.committee import Committee
from normfast.critics.critic import Candidates, Rows, State, padded
from normfast.critics.learned import Learned
from normfast.decoding.beam_loop import HasEnded, TokenScores
from normfast.decoding.beams import DEAD, BeamSearch
from normfast.ops.philox import exponentials, race_words


class CriticStates:
    """A committee during one search: its critics' states for each of B × `beams` rows."""

    def __init__(
        self, committee: Committee, contexts: Rows, beams: int, device: torch.device
    ) -> None:
        self._weighted = [
            (x, committee.critics[name]) for name, x in committee.weights.items() if x
        ]
        own = padded(contexts, "left", device)
        self._contexts = own.repeat_interleave(beams, 0)
        self._memo: dict[Any, Any] = {}
        self._states: list[State] = []
        for _, critic in self._weighted:
            if isinstance(critic, Learned):
                critic.to(device)
            self._states.append(tuple(x.repeat_interleave(beams, 0) for x in critic.start(own)))

    def score(self, written: Tensor, tokens: Tensor, live: Tensor, ended: Tensor) -> Tensor:
        """Return the [R, K] weighted scores of the candidates. Call `keep` afterwards."""
        candidates = Candidates(
            contexts=self._contexts,
            written=written,
            tokens=tokens,
            live=live,
            ended=ended,
            memo=self._memo,
        )
        total = torch.zeros_like(tokens, dtype=torch.float32)
        for index, (weight, critic) in enumerate(self._weighted):
            scores, self._states[index] = critic.extend(self._states[index], candidates)
            total += weight * scores
        return total

    def keep(self, places: Tensor) -> None:
        """Keep the states of the [R] new beams, at these places among the R × K candidates."""
        self._states = [tuple(x.flatten(0, 1)[places] for x in state) for state in self._states]


class CommitteeBeams:
    """A `BeamStrategy` for one search, under which a beam's score is f and not log P alone.

    Each beam proposes its likeliest `proposals` tokens. The next beams are drawn from those without
    replacement, in proportion to exp(f / temperature), which is to rank them by
    f - temperature × log Exp(1).
    """

    def __init__(
        self, committee: Committee, contexts: Rows, proposals: int, temperature: float
    ) -> None:
        self._committee, self._contexts = committee, contexts
        self._proposals, self._temperature = proposals, temperature

    def advance(self, search: BeamSearch, scores: TokenScores, has_ended: HasEnded) -> Tensor:
        running, step, seeds = search.running, search.step, search.seeds
        prompts, beams = running.scores.shape
        if step == 0:
            self._logprobs = running.scores.flatten()  # [R]: log P of each beam
            self._critics = CriticStates(self._committee, self._contexts, beams, seeds.device)
        count = min(self._proposals, scores.values.shape[1])
        logprobs, _, proposed = scores.best(self._logprobs[:, None], count)
        tokens = proposed.clamp(min=0)

        places = torch.arange(tokens.numel(), device=tokens.device).view(prompts, -1)
        parents = places // count % beams
        candidates = search.extend(logprobs.view_as(places), parents, tokens.view_as(places))
        ended = has_ended(candidates.tokens.flatten(0, 1)).view_as(tokens)
        live = (logprobs > DEAD / 2) & search.open.repeat_interleave(beams)[:, None]
        written = running.tokens.flatten(0, 1)[:, running.tokens.shape[-1] - step :]
        f = (logprobs + self._critics.score(written, tokens, live, ended)).view_as(places)

        noise = exponentials(race_words(seeds, seeds.new_tensor(step), 0, f.shape[1])).log()
        order = (f - self._temperature * noise).argsort(descending=True, stable=True)
        ranked = candidates._replace(scores=f).take(order)
        kept = search.settle(ranked, ended.view_as(f).gather(1, order), in_order=True)
        chosen = places.gather(1, order).gather(1, kept).flatten()
        self._logprobs = (logprobs + ended * DEAD).flatten()[chosen]
        self._critics.keep(chosen)
        return proposed
