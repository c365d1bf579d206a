"""The processes of one job. For a process alone, every exchange is a plain call."""

import atexit
import functools
import gc
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, distributed

from normfast.devices import Device, choose_device

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

T = TypeVar("T")


def is_launched() -> bool:
    """Whether this process is one of several, as torchrun or accelerate starts them."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_world_size() > 1
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


@dataclass(frozen=True)
class ProcessGroup:
    """Every process must make the same calls in the same order."""

    rank: int = 0
    size: int = 1
    device: Device = None
    mesh: "DeviceMesh | None" = None  # what the processes exchange through, if they are several

    @property
    def _group(self) -> Any:
        assert self.mesh is not None
        return self.mesh.get_group()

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
            distributed.all_gather_object(everyone, own, self._group)
        return everyone

    def any(self, flag: bool) -> bool:
        vote = torch.tensor(int(flag), device=self.device if self.size > 1 else "cpu")
        self.sum([vote])
        return bool(vote)

    def sum(self, tensors: Iterable[Tensor]) -> None:
        """Replace each tensor, in place, by its sum over the processes."""
        if self.size > 1:
            for work in [
                distributed.all_reduce(x, group=self._group, async_op=True) for x in tensors
            ]:
                work.wait()

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Overwrite `tensor` with the main process's values, and return it."""
        if self.size > 1:
            distributed.broadcast(tensor, 0, self._group)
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


def _end_job() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


def _end_group(world: weakref.ref[Any], mesh: "DeviceMesh") -> None:
    """Free the mesh's group while Python still runs, which makes gloo join its threads.

    A thread frees an exchange's tensors after the caller has moved on. It needs the GIL for that,
    and asking for the GIL during Python's shutdown aborts the process. Only the group's destructor
    waits for the threads, so every reference to the group has to go.
    """
    if distributed.is_initialized() and world() is distributed.group.WORLD:
        distributed.destroy_process_group(mesh.get_group())
    vars(mesh).clear()  # DTensor's caches never let go of a mesh
    gc.collect()  # FSDP's state refers to the group, and to itself


@functools.cache
def _mesh(world: weakref.ref[Any], device_type: str) -> "DeviceMesh":
    """Return a mesh over a new group of all the processes in `world`, the default group.

    That one may have another back end, and can never be freed once a module of torch has taken it
    as a default argument.
    """
    from torch.distributed.device_mesh import DeviceMesh

    group = distributed.new_group(backend=distributed.get_default_backend_for_device(device_type))
    mesh = DeviceMesh.from_group(group, device_type)
    atexit.register(_end_group, world, mesh)
    return mesh


@contextmanager
def joined(device: Device) -> Iterator[ProcessGroup]:
    """Join the job that launched this process. Each process gets its own device of that kind.

    The job is torch's. accelerate's state is not asked, since it keeps the answer of its first
    caller, and a plain `Accelerator()` on a CPU takes each process for the only one.
    """
    if not is_launched():
        yield ProcessGroup(device=device)
        return
    own = torch.device(choose_device(device).type)
    if own.type != "cpu":
        place = os.environ["LOCAL_RANK"] if "LOCAL_RANK" in os.environ else distributed.get_rank()
        own = torch.device(own.type, int(place) % torch.accelerator.device_count())
        torch.accelerator.set_device_index(own)
    if not distributed.is_initialized():
        distributed.init_process_group(distributed.get_default_backend_for_device(own))
        atexit.register(_end_job)
    rank, size = distributed.get_rank(), distributed.get_world_size()
    try:
        yield ProcessGroup(rank, size, own, _mesh(weakref.ref(distributed.group.WORLD), own.type))
    except RuntimeError as error:
        if not isinstance(error, distributed.DistError) and "gloo" not in str(error):
            raise
        raise ConnectionError(
            f"process {rank} has lost another process of the job, so it stops too. "
            "Start the job again with resume=True (--resume)"
        ) from error
