"""Running out of memory, as an error that says which setting to change."""

import errno
import os
import resource
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

_INTACT = ". Any checkpoint is intact"
SAMPLING = (
    "while sampling: lower prompts_per_step or max_new_tokens, "
    f"or, if it was in an evaluation, micro_batch_size{_INTACT}"
)
SCORING = (
    f"while scoring the samples: lower micro_batch_size, or set gradient_checkpointing{_INTACT}"
)
ELSEWHERE = (
    "for the weights and their optimizer: train fewer with trainable='lora', "
    f"set precision='bf16', or share them among several processes with fsdp{_INTACT}"
)
REWARDING = f"in the reward: lower prompts_per_step, or score in smaller batches{_INTACT}"

# What a plain RuntimeError says when torch, C++ or a memory map is refused memory.
_SIGNS = ("DefaultCPUAllocator", "std::bad_alloc", "Cannot allocate memory")
_COMPLETION_BYTES = 256  # the least that its text, its ids and its scores take as Python objects


class OutOfMemoryError(MemoryError):
    pass


def _capacity(device: torch.device | None) -> int:
    """Return the most bytes that this process could ever hold on a GPU, or else on the host."""
    if device is not None and device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    cap = resource.getrlimit(resource.RLIMIT_AS)[0]
    return installed if cap == resource.RLIM_INFINITY else min(installed, cap)


def require_memory(
    settings: Mapping[str, int], least_bytes: int, device: torch.device | None = None
) -> None:
    """Refuse, before any work, settings that need more than all of the memory.

    Otherwise Linux grants the memory a page at a time, and ends up killing the process.
    """
    if least_bytes > (capacity := _capacity(device)):
        given = " with ".join(f"{name}={value}" for name, value in settings.items())
        raise OutOfMemoryError(
            f"{given} needs at least {least_bytes / 2**30:,.1f} GiB of memory, and there are "
            f"{capacity / 2**30:,.1f}: lower {' or '.join(settings)}"
        )


def require_room_to_sample(
    settings: Mapping[str, int], total: int, at_once: int, vocab: int, device: torch.device
) -> None:
    """Refuse `total` completions, if they or the logits of `at_once` of them cannot fit."""
    require_memory(settings, total * _COMPLETION_BYTES)
    require_memory(settings, at_once * vocab * 2, device)  # in half precision at the least


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return getattr(error, "errno", None) == errno.ENOMEM or any(x in str(error) for x in _SIGNS)


@contextmanager
def explain_out_of_memory(advice: str) -> Iterator[None]:
    """Add `advice` to any failure for lack of memory. The innermost advice is the one given."""
    try:
        yield
    except OutOfMemoryError:
        raise
    except (MemoryError, RuntimeError, OSError) as error:
        if not _is_out_of_memory(error):
            raise
        raise OutOfMemoryError(f"out of memory {advice}") from error
