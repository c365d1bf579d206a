"""A run's random choices, as functions of its seed and step. So a checkpoint holds no generator."""

import torch
from torch import Tensor

from normfast.ops.philox import race_words

_ORDER, _ROLLOUTS, _EVALUATION = range(3)


def _integers(seed: int, purpose: int, index: int, count: int) -> Tensor:
    key = torch.tensor([seed % 2**63])
    words = race_words(key, torch.tensor(index), purpose, 2 * count)
    return words[0, ::2] << 31 ^ words[0, 1::2]


def prompt_indices(seed: int, step: int, per_step: int, total: int) -> list[int]:
    """Return the step's place in an endless series of shuffles of `total` prompts."""
    first, last = step * per_step, (step + 1) * per_step - 1
    epochs = range(first // total, last // total + 1)
    order = torch.cat([_integers(seed, _ORDER, epoch, total).argsort() for epoch in epochs])
    return order[first % total :][:per_step].tolist()


def rollout_seeds(seed: int, step: int, prompts: int, samples: int) -> Tensor:
    return _integers(seed, _ROLLOUTS, step, prompts * samples).view(prompts, samples)


def evaluation_seeds(seed: int, prompts: int, samples: int) -> Tensor:
    return _integers(seed, _EVALUATION, 0, prompts * samples).view(prompts, samples)
