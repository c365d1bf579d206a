"""The processes of one job. For a process alone, every exchange is a plain call."""

import atexit
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from normfast.devices import Device, choose_device

T = TypeVar("T")


def is_launched() -> bool:
    """Whether torchrun or accelerate started this process as one of several."""
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


@dataclass(frozen=True)
class ProcessGroup:
    """Every process must make the same calls in the same order."""

    rank: int = 0
    size: int = 1
    device: Device = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def share(self, count: int) -> list[int]:
        """Return this process's indices.

        Repeats of the last index make every share the same size.
        """
        each = -(-count // self.size)
        return [min(self.rank * each + i, count - 1) for i in range(each)]

    def gather(self, own: T) -> list[T]:
        everyone = [own] * self.size
        if self.size > 1:
            distributed.all_gather_object(everyone, own)
        return everyone

    def any(self, flag: bool) -> bool:
        vote = torch.tensor(int(flag), device=self.device if self.size > 1 else "cpu")
        self.sum([vote])
        return bool(vote)

    def sum(self, tensors: Iterable[Tensor]) -> None:
        """Replace each tensor, in place, by its sum over the processes."""
        if self.size > 1:
            for work in [distributed.all_reduce(x, async_op=True) for x in tensors]:
                work.wait()

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Overwrite `tensor` with the main process's values, and return it."""
        if self.size > 1:
            distributed.broadcast(tensor, 0)
        return tensor

    def on_main(self, work: Callable[[], T]) -> T:
        """Do `work` in the main process. Every process gets its result, or fails with it."""
        result: Any = None
        try:
            result = work() if self.is_main else None
        except Exception as error:
            self.gather((None, f"{type(error).__name__}: {error}"))
            raise
        result, failure = self.gather((result, None))[0]
        if failure:
            raise ChildProcessError(f"the main process stopped, on {failure}")
        return result  # type: ignore[no-any-return]


ALONE = ProcessGroup()


def _leave() -> None:
    """End the group, and let gloo's threads free their last tensors while Python still runs.

    They need the GIL for that, and asking for it during the shutdown aborts the process. Nothing
    waits for them if FSDP's mesh still refers to the group.
    """
    if distributed.is_initialized():
        distributed.destroy_process_group()
        time.sleep(0.5)


@contextmanager
def joined(device: Device) -> Iterator[ProcessGroup]:
    """Join the job that launched this process. Each process gets its own device of that kind."""
    if not is_launched():
        yield ProcessGroup(device=device)
        return
    from accelerate import PartialState

    if not distributed.is_initialized():
        atexit.register(_leave)
    on_cpu = choose_device(device).type == "cpu"
    state = PartialState(cpu=on_cpu)
    try:
        yield ProcessGroup(
            state.process_index, state.num_processes, "cpu" if on_cpu else state.device
        )
    except RuntimeError as error:
        if not isinstance(error, distributed.DistError) and "gloo" not in str(error):
            raise
        raise ConnectionError(
            f"process {state.process_index} has lost another process of the job, so it stops too. "
            "Start the job again with resume=True (--resume)"
        ) from error
