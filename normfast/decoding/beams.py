"""Beam search's bookkeeping, with transformers' rules for finishing and for stopping."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

DEAD = -1e9  # finite, so that dead beams still fill out the candidates when few tokens are allowed


class Hypotheses(NamedTuple):
    """N sequences for each of B prompts."""

    scores: Tensor  # [B, N]
    tokens: Tensor  # [B, N, T], with the prompt
    origins: Tensor  # [B, N, new]: the row that each new token was chosen from, then -1

    def take(self, places: Tensor) -> "Hypotheses":
        prompts = torch.arange(len(places), device=places.device)[:, None]
        return Hypotheses(*(field[prompts, places] for field in self))

    def appended(self, tokens: Tensor, origins: Tensor) -> "Hypotheses":
        return Hypotheses(
            self.scores,
            torch.cat([self.tokens, tokens[..., None]], -1),
            torch.cat([self.origins, origins[..., None]], -1),
        )

    def best(self, count: int) -> Tensor:
        return self.scores.argsort(descending=True, stable=True)[:, :count]


@dataclass(frozen=True, kw_only=True)
class BeamRules:
    beams: int
    max_new_tokens: int
    length_penalty: float
    early_stopping: bool | str
    pad_id: int


class BeamSearch:
    """Each step is `extend` by the best candidates, then `settle` on which of them have ended."""

    def __init__(self, prompts: Tensor, rules: BeamRules, seeds: Tensor) -> None:
        """Start from [B, T] `prompts`. The [B] `seeds` are for a strategy that draws its beams."""
        self._rules, self.seeds = rules, seeds
        self._rows = torch.arange(len(prompts) * rules.beams, device=prompts.device)
        self._rows = self._rows.view(len(prompts), rules.beams)
        tokens = prompts[:, None].expand(-1, rules.beams, -1)
        dead = torch.full_like(self._rows, DEAD, dtype=torch.float32)
        self.finished = Hypotheses(dead, tokens, tokens[..., :0])
        self.running = self.finished._replace(scores=dead.clone())
        self.running.scores[:, 0] = 0  # the beams start alike, so only one may offer candidates
        self.open = torch.ones_like(dead[:, 0], dtype=torch.bool)

    def extend(self, scores: Tensor, beams: Tensor, tokens: Tensor) -> Hypotheses:
        """Return the candidates whose scores, parent beams and tokens `beam_step` gave."""
        parents = self.running.take(beams)._replace(scores=scores)
        return parents.appended(tokens, self._rows[:, :1] + beams)

    def settle(self, candidates: Hypotheses, ended: Tensor, in_order: bool = False) -> Tensor:
        """Keep the best that go on, or the first if `in_order`, and return their places.

        A candidate that ends counts if it ranks among the beams.
        """
        rules, length = self._rules, candidates.origins.shape[-1]
        going = candidates._replace(scores=candidates.scores + ended * DEAD)
        kept = (
            ended.byte().argsort(stable=True)[:, : rules.beams]
            if in_order
            else going.best(rules.beams)
        )
        self.running = going.take(kept)

        admitted = ended & self.open[:, None]
        admitted[:, rules.beams :] = False
        scores = (candidates.scores / length**rules.length_penalty).where(admitted, -torch.inf)
        pads = (torch.full_like(self._rows, value) for value in (rules.pad_id, -1))
        sides = zip(self.finished.appended(*pads), candidates._replace(scores=scores), strict=True)
        pool = Hypotheses(*(torch.cat(pair, 1) for pair in sides))
        self.finished = pool.take(pool.best(rules.beams))

        if rules.early_stopping == "never" and rules.length_penalty > 0:
            length = rules.max_new_tokens
        hope = self.running.scores.amax(1) / length**rules.length_penalty
        self.open &= (hope > self.finished.scores[:, -1]) & ~ended.all(-1)
        if rules.early_stopping is True:
            self.open &= self.finished.origins[..., 0].amin(-1) < 0
        return kept

    @property
    def step(self) -> int:
        """The number of new tokens that each running beam has."""
        return self.running.origins.shape[-1]

    def results(self, count: int) -> Hypotheses:
        """Return each prompt's best `count`, cut to the longest of them."""
        scores, tokens, origins = (field[:, :count] for field in self.finished)
        spare = origins.shape[-1] - int((origins >= 0).sum(-1).max())
        return Hypotheses(scores, *(x[..., : x.shape[-1] - spare] for x in (tokens, origins)))
