"""Supervised descent: AdamW, with a linear warm-up and decay."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn
from transformers import get_linear_schedule_with_warmup

Batch = TypeVar("Batch")


def descend(
    model: nn.Module,
    losses: Callable[[Batch], Iterable[Tensor]],
    batches: Sequence[Batch],
    learning_rate: float,
    progress: bool = True,
) -> None:
    """Make one update for each batch. Its `losses` are differentiated one at a time, and add up."""
    parameters = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=learning_rate, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, len(batches) // 16, len(batches))
    for batch in track(batches, "Training", console=Console(stderr=True), disable=not progress):
        for loss in losses(batch):
            loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, error_if_nonfinite=True)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
