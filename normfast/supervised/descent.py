"""Supervised descent: AdamW, with a linear warm-up and decay."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TypeVar

import torch
from torch import Tensor, nn

from normfast.interrupts import uninterrupted
from normfast.out_of_memory import require_memory
from normfast.report.progress import counting
from normfast.supervised.checkpoint import Checkpoint, generator_states

Batch = TypeVar("Batch")


def require_room_for_epochs(epochs: int, examples: int) -> None:
    """Refuse so many epochs that their batches cannot be listed: a list each, of pointers."""
    require_memory({"epochs": epochs}, epochs * (56 + 8 * examples))


def _rate(step: int, steps: int) -> float:
    """Return the share of the peak learning rate, as transformers' linear schedule does."""
    warmup = steps // 16
    return step / warmup if step < warmup else (steps - step) / (steps - warmup)


def descend(
    model: nn.Module,
    losses: Callable[[Batch], Iterable[Tensor]],
    batches: Sequence[Batch],
    learning_rate: float,
    progress: bool = True,
    checkpoint: Checkpoint | None = None,
) -> None:
    """Make one update for each batch. Its `losses` are differentiated one at a time, and add up.

    With a `checkpoint`, it starts from the saved step. It saves when that is due, at the end, and
    after Ctrl-C or an error.
    """
    parameters = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=learning_rate, fused=True)
    if checkpoint:
        checkpoint.restore(optimizer)
    done, steps, device = checkpoint.steps if checkpoint else 0, len(batches), parameters[0].device
    generators: dict[str, Tensor] | None = (
        None  # after the last step, unless an update is half made
    )

    def save() -> None:
        if checkpoint and generators and done > checkpoint.steps:
            checkpoint.save(done, optimizer, generators)

    try:
        with counting("Training", steps, progress, done) as advance:
            for batch in batches[done:]:
                for loss in losses(batch):
                    loss.backward()
                torch.nn.utils.clip_grad_norm_(parameters, 1.0, error_if_nonfinite=True)
                optimizer.param_groups[0]["lr"] = learning_rate * _rate(done, steps)
                with uninterrupted():
                    generators = None
                    optimizer.step()
                    done, generators = done + 1, generator_states(device)
                optimizer.zero_grad()
                if checkpoint and checkpoint.is_due():
                    save()
                advance()
        save()
    except BaseException:
        with suppress(MemoryError, OSError):  # the first error is the one to report
            save()
        raise
