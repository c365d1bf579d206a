"""How long a draft should be, from the share of tokens accepted so far and a model of costs.

Costs follow from a rule and not from a clock. A pass of another size may round differently, so a
timing could change a seeded row's text from one run to the next.
"""

from collections.abc import Sequence
from dataclasses import dataclass

# A pass over n tokens costs as much as RIDGE + n: reading the weights, and then the arithmetic.
_CPU_RIDGE, _GPU_RIDGE = 12, 128
_PRIOR_WEIGHT, _MEMORY = 2, 12  # in proposals
_FIRST_GUESS = 0.7  # of the acceptance over all levels of confidence
_TRIAL_SHARE = 0.06  # of a first pause, which its trial costs. Each failure halves that.


@dataclass
class _Average:
    """The mean of the first observations, and then a moving average."""

    value: float
    weight: int = _PRIOR_WEIGHT

    def add(self, observation: float) -> None:
        self.weight = min(self.weight + 1, _MEMORY)
        self.value += (observation - self.value) / self.weight


@dataclass
class Draft:
    """A row's draft so far. Its unit of cost is a plain step of that row, which yields a token."""

    chance: float = 1.0  # that all of it is accepted
    tokens: float = 1.0  # expected, with the one that the model adds itself
    cost: float = 1.0

    def is_improved_by(self, acceptance: float, cost: float) -> bool:
        """Whether one more token would raise the expected tokens for each unit of cost."""
        return self.chance * acceptance * self.cost > self.tokens * cost


class DraftLength:
    """Decides, token by token, whether to draft on. The rows of a call share what it learns.

    Args:
        cost, acceptance: the drafter's.
        most: the longest draft.
    """

    def __init__(self, cost: float, acceptance: Sequence[float], most: int, on_cpu: bool) -> None:
        self.most, self._cost = most, cost
        self._ridge = _CPU_RIDGE if on_cpu else _GPU_RIDGE
        self._overall, self._levels = _Average(_FIRST_GUESS), list(map(_Average, acceptance))
        self._verifying, self._paused, self._patience = 0.0, 0, 1

    def record(self, confidence: int, is_accepted: bool) -> None:
        self._overall.add(is_accepted)
        self._levels[confidence].add(is_accepted)

    def begin(self, rows: int) -> bool:
        """Begin a pass of that many rows, and return whether to propose anything for it.

        While drafts do not pay, a trial after ever longer pauses shows whether they now would.
        """
        self._verifying = rows / (self._ridge + rows)
        if not self._cost:  # a free proposal teaches, even if it is not verified
            return True
        if self.wants_more(Draft()):
            self._paused, self._patience = 0, 1
            return True
        self._paused, cost = self._paused + 1, self._cost + self._verifying
        if cost >= 1 or self._paused < self._patience * cost / _TRIAL_SHARE:
            return False
        self._paused, self._patience = 0, 2 * self._patience
        return True

    def wants_more(self, draft: Draft) -> bool:
        """Whether it is worth proposing another token, whose confidence is not known yet."""
        cost = self._cost + self._verifying
        return not self._cost or draft.is_improved_by(self._overall.value, cost)

    def takes(self, draft: Draft, confidence: int) -> bool:
        """Add a proposed token to the draft, if it is worth verifying."""
        draft.cost += self._cost
        acceptance = self._levels[confidence].value
        if not draft.is_improved_by(acceptance, self._verifying):
            return False
        draft.chance *= acceptance
        draft.tokens, draft.cost = draft.tokens + draft.chance, draft.cost + self._verifying
        return True
