"""Running out of memory, as an error that says which setting to change."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

SAMPLING = (
    "while sampling: lower prompts_per_step or max_new_tokens, "
    "or, if it was in an evaluation, micro_batch_size"
)
SCORING = "while scoring the samples: lower micro_batch_size, or set gradient_checkpointing"
ELSEWHERE = (
    "for the weights and their optimizer: train fewer with trainable='lora', "
    "set precision='bf16', or share them among several processes with fsdp"
)
REWARDING = "in the reward: lower prompts_per_step, or score in smaller batches"


class OutOfMemoryError(MemoryError):
    pass


@contextmanager
def advising(advice: str) -> Iterator[None]:
    try:
        yield
    except OutOfMemoryError:
        raise
    except (MemoryError, RuntimeError) as error:
        typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not typed and "DefaultCPUAllocator" not in str(error):
            raise
        raise OutOfMemoryError(f"out of memory {advice}. Any checkpoint is intact") from error
