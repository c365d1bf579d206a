"""Reading a few values of each of a model's tensors, in much less time than a decoding step."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from operator import attrgetter
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# A matrix has a sample in every 48 rows and columns, so that a change to one head is seen.
# A vector is read whole.
_SPACING, _FEWEST, _MOST = 48, 12, 128
_MOST_MODELS = 16  # whose addresses are cached


class Samples(NamedTuple):
    layout: Hashable  # where the tensors lie
    values: bytes


def _sample(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, int]:
    """Return the size and the stride of a tensor's sample. A matrix's runs down its diagonal."""
    if len(shape) < 2 or not math.prod(shape):
        return math.prod(shape), strides[0] if strides else 1
    span = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    count = min(max(_FEWEST, math.prod(shape[:-2]) * max(shape[-2:]) // _SPACING), _MOST)
    row, step = max(1, *strides), max(1, span // count)
    if step >= row:  # some whole rows, and a part of one
        step = step // row * row + max(1, row // count)
    return span // step + 1, step


class _Addresses:
    """Where the samples of tensors on a CPU are. It owns no memory, and so keeps no weight alive.

    A torch op for each tensor would take ten times as long as one gather from their addresses.
    """

    def __init__(self, tensors: Sequence[Tensor], layout: Hashable) -> None:
        self._layout = layout
        runs, scattered = [], [np.empty(0, dtype=np.int64)]
        for x in tensors:
            (size, step), address, dtype = _sample(x.shape, x.stride()), x.data_ptr(), x.dtype
            if step == 1:
                runs += [(address, address + size * dtype.itemsize)] if size else []
            else:
                starts = address + np.arange(size) * step * dtype.itemsize
                scattered.append(np.add.outer(starts, np.arange(dtype.itemsize)).ravel())
        addresses = np.concatenate(scattered)
        bounds = np.concatenate([addresses, np.array(runs, dtype=np.int64).ravel()])
        first, size = int(bounds.min()), int(np.ptp(bounds)) + 1
        span = {"data": (first, True), "shape": (size,), "typestr": "|u1", "version": 3}
        self._memory = np.asarray(SimpleNamespace(__array_interface__=span))
        self._offsets = addresses - first
        self._runs = [self._memory[start - first : end - first].data for start, end in runs]

    def read(self) -> Samples:
        """The caller must hold tensors that have this layout."""
        return Samples(self._layout, b"".join([self._memory.take(self._offsets).data, *self._runs]))


_known: dict[Hashable, _Addresses] = {}  # by layout


@torch.no_grad()
def _read_with_torch(tensors: Sequence[Tensor]) -> bytes:
    """Return the samples of tensors on any device, with one copy to the host."""
    by_kind = defaultdict(list)
    for x in tensors:
        size, step = _sample(x.shape, x.stride())
        by_kind[x.dtype, x.device].append(x.as_strided((size,), (step,)))
    parts = [torch.cat(same).view(torch.uint8) for same in by_kind.values()]
    return torch.cat([x.to(parts[0].device) for x in parts]).cpu().numpy().tobytes()


def sample_weights(tensors: Sequence[Tensor]) -> Samples:
    """Return where the tensors lie, with all of each vector and a sample of each matrix."""
    # These keep the memory alive even if another thread replaces a parameter's data.
    storages = list(map(Tensor.untyped_storage, tensors))
    layout = (
        tuple(map(Tensor.data_ptr, tensors)),
        tuple(map(attrgetter("nbytes"), tensors)),
        tuple([x.is_contiguous() or (x.shape, x.stride()) for x in tensors]),
        tensors[0].device,
    )
    if (addresses := _known.get(layout)) is None:
        if not all(x.is_cpu for x in tensors) or not all(x.nbytes() for x in storages):
            return Samples(layout, _read_with_torch(tensors))
        if len(_known) >= _MOST_MODELS:
            _known.clear()
        addresses = _known[layout] = _Addresses(tensors, layout)
    return addresses.read()
