"""Targets, weights and reductions: what the two forms of the loss share."""

import torch
from torch import Tensor

from normfast.arguments import require_choice, require_number
from normfast.ops.library import require_integers, require_shape


def flatten_targets(
    rows: Tensor,
    targets: Tensor,
    weights: Tensor,
    ignore_index: int,
    reduction: str,
    temperature: float,
) -> tuple[Tensor, Tensor]:
    """Check the arguments against [..., X] `rows`; return int64 [N], and fp32 [N], 0 if ignored."""
    require_choice("reduction", reduction, ("mean", "sum", "none"))
    require_number("temperature", temperature, positive=True)
    require_integers("targets", targets)
    if not isinstance(weights, Tensor):
        raise TypeError(f"weights must be a tensor, got {type(weights).__name__}")
    for name, tensor in (("targets", targets), ("weights", weights)):
        require_shape(name, tensor, rows.shape[:-1])
        if tensor.device != rows.device:
            raise ValueError(f"{name} must be on {rows.device}, got {tensor.device}")
    targets = targets.reshape(-1).long()
    return targets, weights.reshape(-1).float().where(targets != ignore_index, 0)


def screen(targets: Tensor, ignore_index: int, vocab: int) -> tuple[Tensor, Tensor]:
    """Return the targets with -1 for each row to skip, and which of those are out of range.

    On CPU such a row is an error. Elsewhere that would cost a sync, and its loss must be made NaN.
    """
    ignored = targets == ignore_index
    stray = ((targets < 0) | (targets >= vocab)) & ~ignored
    if targets.is_cpu and stray.any():
        row = int(stray.byte().argmax())
        raise ValueError(
            f"target {int(targets[row])} in row {row} is outside the vocabulary [0, {vocab}), "
            f"and is not ignore_index ({ignore_index})"
        )
    return targets.masked_fill(ignored | stray, -1), stray


def weigh(losses: Tensor, weights: Tensor) -> Tensor:
    """Return weights * losses, in which a weight of zero also cancels a loss that is not finite."""
    return weights * torch.where(losses.isfinite() | (weights != 0), losses, 0)


def normalize(total: Tensor, targets: Tensor, ignore_index: int, reduction: str) -> Tensor:
    """Return the "sum" or the "mean", from the sum. The mean of no targets is 0."""
    return total if reduction == "sum" else total / (targets != ignore_index).sum().clamp(min=1)
