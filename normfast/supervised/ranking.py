"""Teaching a critic to rank a human continuation above a distractor."""

import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from normfast.critics.critic import padded
from normfast.critics.learned import Learned
from normfast.metrics import intervals
from normfast.supervised.descent import descend

PREFIXES = (1, 3, 5, 7, 9, 11, 16, 21, 26)  # tokens; and the whole
_BATCH, _RATE = 32, 3e-3


class Pair(NamedTuple):
    context: list[int]
    human: list[int]
    distractor: list[int]


def margins(critic: Learned, pairs: Sequence[Pair]) -> tuple[Tensor, Tensor]:
    """Return [N, 10] s(human) - s(distractor) at each prefix, and which prefixes count.

    The whole is the shorter text's length, so that length tells nothing. It is last, and counts.
    """
    device = critic.vectors.device
    contexts, humans, distractors = zip(*pairs, strict=True)
    odds = critic(
        padded(contexts * 2, "left", device), padded(humans + distractors, "right", device)
    )
    whole = torch.tensor([min(len(x.human), len(x.distractor)) for x in pairs], device=device)
    lengths = whole.new_tensor([*PREFIXES, 2**62])
    counts = lengths < whole[:, None]
    counts[:, -1] = True
    return torch.sub(*odds.chunk(2)).gather(1, lengths.minimum(whole[:, None]) - 1), counts


def ranking_loss(critic: Learned, pairs: Sequence[Pair]) -> Tensor:
    gaps, counts = margins(critic, pairs)
    return -(functional.logsigmoid(gaps) * counts).sum(1).mean()


def train_critic(
    critic: Learned, pairs: Callable[[], list[Pair]], epochs: int, rng: random.Random, show: bool
) -> None:
    """Train a critic. `pairs` is called for each epoch, and may draw new distractors."""
    batches = []
    for _ in range(epochs):
        rng.shuffle(epoch := pairs())
        batches += [epoch[i : i + _BATCH] for i in range(0, len(epoch), _BATCH)]
    with torch.enable_grad():
        descend(critic, lambda batch: [ranking_loss(critic, batch)], batches, _RATE, show)
    critic.requires_grad_(False)


def accuracy(critic: Learned, pairs: Sequence[Pair]) -> intervals.Estimate:
    """Return how often the whole human continuation ranks higher."""
    batches = (pairs[i : i + _BATCH] for i in range(0, len(pairs), _BATCH))
    wins = torch.cat([margins(critic, batch)[0][:, -1] > 0 for batch in batches])
    return intervals.proportion(wins.cpu().numpy())
