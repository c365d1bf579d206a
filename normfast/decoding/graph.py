"""A decoding step as a CUDA graph: one launch in place of some hundreds."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class _Watch(TorchDispatchMode):
    """Notices what a graph cannot hold: a wait for the device, or data on the host."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.capturable = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        tensors = [x for x in tree_leaves((args, result)) if isinstance(x, Tensor)]
        if on_device := [x for x in tensors if not x.is_cpu]:
            name = op.overloadpacket.__name__
            if name.startswith("index"):
                waits = any(x.dtype == torch.bool for x in on_device[1:])
            else:
                waits = name == "is_nonzero" or not _WAITING.isdisjoint(op.tags)
            copies = name in ("to", "_to_copy", "copy_")
            crosses = any(x.is_cpu and (copies or x.dim()) for x in tensors)
            self.capturable &= not (waits or crosses or name == "lift_fresh")  # torch.tensor()
        return result


@dataclass
class _Lane:
    """Graphs that follow one another share a stream and a pool, so their memory is reused."""

    stream: torch.cuda.Stream
    graph: torch.cuda.CUDAGraph | None = None  # the latest, which keeps the pool alive


_idle: dict[torch.device, list[_Lane]] = defaultdict(list)
_capturing = threading.Lock()  # torch allows a process one capture at a time


class Graphed:
    """Calls `step`, whose tensors must stay where they are, and whose Python must have no effect.

    The first call is eager. It warms the libraries up, and shows whether the step can be captured:
    a capture that fails would leave torch's allocator and generator unusable.
    """

    def __init__(self, step: Callable[[], Tensor], device: torch.device) -> None:
        try:
            self._lane = _idle[device].pop()
        except IndexError:
            self._lane = _Lane(torch.cuda.Stream(device))
        weakref.finalize(self, _idle[device].append, self._lane)
        self._step, self._device = step, device
        self._watch: _Watch | None = None
        self._out: Tensor | None = None

    @property
    def captured(self) -> bool:
        return self._out is not None

    def __call__(self) -> Tensor:
        if self._watch is None:
            with _Watch() as self._watch:
                return self._aside(self._step)
        if not self._watch.capturable:
            return self._step()
        if self._out is None:
            self._out = self._aside(self._capture)
        assert self._lane.graph is not None
        self._lane.graph.replay()
        return self._out.clone()

    def _aside(self, work: Callable[[], Tensor]) -> Tensor:
        """On the lane's stream, since the default one cannot be captured."""
        main, side = torch.cuda.current_stream(self._device), self._lane.stream
        side.wait_stream(main)
        with torch.cuda.stream(side):
            result = work()
        main.wait_stream(side)
        return result

    def _capture(self) -> Tensor:
        """`torch.cuda.graph` would also wait for the device and empty the allocator's cache."""
        graph, last = torch.cuda.CUDAGraph(), self._lane.graph
        with _capturing:
            graph.capture_begin(last.pool() if last else None, capture_error_mode="thread_local")
            try:
                out = self._step()
            finally:
                graph.capture_end()
        self._lane.graph = graph
        return out
