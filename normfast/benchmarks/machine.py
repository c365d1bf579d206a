"""What the machine can do at best: read, copy and multiply."""

from collections.abc import Callable

import torch

from normfast.benchmarks.timing import Entry, take_turns
from normfast.ops.linear import linear

_FLOATS, _SIDE = 1 << 27, 1536  # 512 MB, which no cache holds; and a square matrix


def limits(rounds: int) -> dict[str, float]:
    """Return the machine's best rates. A copy counts the bytes read and those written."""
    source, target, square = torch.ones(_FLOATS), torch.ones(_FLOATS), torch.ones(_SIDE, _SIDE)
    work: dict[str, tuple[int, Callable[[], object]]] = {
        "read, GB/s": (source.nbytes, source.sum),
        "copy, GB/s": (2 * source.nbytes, lambda: target.copy_(source)),
        "torch's product, GFLOP/s": (2 * _SIDE**3, lambda: square @ square),
        "normfast's product, GFLOP/s": (2 * _SIDE**3, lambda: linear(square, square.T, None)),
    }
    seconds = take_turns({name: Entry(run) for name, (_, run) in work.items()}, rounds)
    return {name: amount / min(seconds[name]) / 1e9 for name, (amount, _) in work.items()}
