"""Learning the critics' weights, so that f of decoded text comes near f of human text."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

RATE = 1e-3


def learn_weights(gaps: Iterable[Callable[[Tensor], Tensor]], count: int) -> Tensor:
    """Descend on the squared gap, clamp at 0, and return the mean of the [count] weights' path.

    Each of `gaps` decodes one context with the weights given, and returns [1 + count]: the human
    continuation's log P and scores, less the decoded one's.
    """
    weights, path = torch.zeros(count), []
    for gap in gaps:
        differences = gap(weights)
        error = differences[0] + weights @ differences[1:]
        weights = (weights - RATE * 2 * error * differences[1:]).clamp(min=0)
        path.append(weights)
    return torch.stack(path).mean(0)
