"""Running out of memory, as an error that says which setting to change."""

import errno
from collections.abc import Iterator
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


class OutOfMemoryError(MemoryError):
    pass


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
