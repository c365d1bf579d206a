"""A decoding step as a CUDA graph: one launch in place of some hundreds."""

import gc
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from normfast.arguments import require_choice
from normfast.models.internals import COPYING_OPS, TorchDispatchMode, tree_leaves
from normfast.ops import backend
from normfast.ops.first_use import is_checking

_SYNC_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_UNTAGGED_SYNCS = ("is_nonzero", "isin", "histc")


def graph_mode(device: torch.device) -> str:
    """Return whether graphs are "off", last for one "call", or are to "keep" between calls."""
    # "keep" is to be the default once `make gpu-check` has passed on hardware.
    mode = os.environ.get("NORMFAST_CUDA_GRAPHS") or "call"
    require_choice("NORMFAST_CUDA_GRAPHS", mode, ("off", "call", "keep"))
    return "off" if backend.select(device).name == "reference" else mode


class _CaptureCheck(TorchDispatchMode):
    """Notices what a graph cannot hold: a host sync, or data that comes from the host."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.capturable = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if is_checking.get():  # a kernel's first use, which the capture will not repeat
            return result
        tensors = [x for x in tree_leaves((args, result)) if isinstance(x, Tensor)]
        if on_device := [x for x in tensors if not x.is_cpu]:
            name = op.overloadpacket.__name__
            if name.startswith("index"):
                syncs = any(x.dtype == torch.bool for x in on_device[1:])
            else:
                syncs = name in _UNTAGGED_SYNCS or not _SYNC_TAGS.isdisjoint(op.tags)
            copies = name in COPYING_OPS
            crosses = any(x.is_cpu and (copies or x.dim()) for x in tensors)
            self.capturable &= not (syncs or crosses or name == "lift_fresh")  # torch.tensor()
        return result


@dataclass
class _Pool:
    """Graphs that follow one another share a stream and a pool, so their memory is reused.

    The pool owns its graphs, since destroying one is safe only before a warm-up. It frees the
    cuBLAS workspace of the stream, which the stream's other graphs have recorded (pytorch#193402),
    and it ends any capture that is under way (pytorch#161037).
    """

    stream: torch.cuda.Stream
    graphs: list[torch.cuda.CUDAGraph] = field(default_factory=list)
    latest: torch.cuda.CUDAGraph | None = None  # which keeps the memory from going back to CUDA


_idle: dict[torch.device, list[_Pool]] = defaultdict(list)
_capturing = threading.Lock()  # torch allows a process one capture at a time


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Graphed:
    """Calls `step`, whose tensors must stay where they are, and whose Python must have no effect.

    The first call is eager. It warms the libraries up, and shows whether the step can be captured:
    a capture that fails would leave torch's allocator and generator unusable. A graph shares the
    memory of its `sibling`, so the two must not run at once.
    """

    def __init__(
        self, step: Callable[[], Tensor], device: torch.device, sibling: "Graphed | None" = None
    ) -> None:
        self._step, self._device, self._sibling = step, device, sibling
        self._pool: _Pool = self._take_pool() if sibling is None else sibling._pool
        self._is_checked = False
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

    def _take_pool(self) -> _Pool:
        try:
            pool = _idle[self._device].pop()
        except IndexError:
            pool = _Pool(torch.cuda.Stream(self._device))
        with _capturing:  # none of an idle pool's graphs will be replayed again
            pool.graphs = [pool.latest] if pool.latest else []
        weakref.finalize(self, _idle[self._device].append, pool)
        return pool

    @property
    def captured(self) -> bool:
        return self._captured is not None

    def __call__(self) -> Tensor:
        if self._captured is not None:
            graph, out = self._captured
            graph.replay()
            return out.clone()
        if self._is_checked:
            return self._step()
        with _CaptureCheck() as check:
            out = self._on_side_stream(self._step)
        self._is_checked = True
        if check.capturable:
            self._on_side_stream(self._capture)
        return out

    def _on_side_stream(self, work: Callable[[], Tensor]) -> Tensor:
        """Do `work` on the pool's stream, since the default stream cannot be captured."""
        main, side = torch.cuda.current_stream(self._device), self._pool.stream
        side.wait_stream(main)
        with torch.cuda.stream(side):
            try:
                return work()
            finally:
                main.wait_stream(side)

    def _capture(self) -> Tensor:
        """Capture the step. `torch.cuda.graph` would also sync, and empty the allocator's cache."""
        graph, pool = torch.cuda.CUDAGraph(), self._pool
        pool.graphs.append(graph)
        memory = pool.latest.pool() if pool.latest else None
        with _capturing, _no_garbage_collection():  # the user's garbage may hold a graph too
            graph.capture_begin(memory, capture_error_mode="thread_local")
            try:
                out = self._step()
            finally:
                graph.capture_end()
        pool.latest, self._captured = graph, (graph, out)
        return out
