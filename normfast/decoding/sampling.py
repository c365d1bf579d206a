"""Completing prompts under a stopping rule that runs on the host, as rollouts and studies do."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from normfast.decoding.batch import Batch, Move, decode
from normfast.ops.filters import sampling_error
from normfast.ops.sample import sample


class Samples(NamedTuple):
    """R completions, with each prompt's samples next to each other."""

    ids: list[list[int]]
    notes: Tensor  # [T, ...]: what was noted of each of their tokens, one row after another


def complete(
    batch: Batch,
    pick: Callable[[int, Tensor], tuple[Tensor, Tensor]],
    stop: Callable[[int, list[int]], int | None],
    *,
    max_new_tokens: int,
    vocab: int,
    anyone: Callable[[bool], bool] = bool,
) -> Samples:
    """Decode every row of `batch` until it stops.

    Args:
        pick: takes the step and the logits of `batch.rows`, and returns their tokens and anything
            to note of each, such as its log-probability.
        stop: takes a row and its ids. It returns how many to keep, or None if the row goes on.
        vocab: the logits of later ids are left out.
        anyone: takes whether a row goes on, and returns whether to run another step. Processes
            that share a model must run the same number.
    """
    ids: list[list[int]] = [[] for _ in range(batch.size)]
    going, notes = [True] * batch.size, []

    def choose(step: int, logits: Tensor) -> Move | None:
        logits = logits[:, :vocab]
        tokens, noted = map(batch.spread, pick(step, logits))
        notes.append(noted)
        for row, token in enumerate(tokens.tolist()):
            if not going[row]:
                continue
            if token < 0:
                raise sampling_error(batch.spread(logits), row)
            ids[row].append(token)
            if (length := stop(row, ids[row])) is not None:
                del ids[row][length:]
                going[row] = False
        if step + 1 == max_new_tokens or not anyone(any(going)):
            return None
        # If all have finished, the last of them write on, to keep step with the other processes.
        retires = any(going) and not all(going)
        return Move(tokens.clamp(min=0), torch.tensor(going, device="cpu") if retires else None)

    decode(batch, choose)
    by_row = zip(torch.stack(notes, 1), ids, strict=True)
    return Samples(ids, torch.cat([noted[: len(own)] for noted, own in by_row]))


def sample_completions(
    batch: Batch,
    seeds: Tensor,
    *,
    max_new_tokens: int,
    stop: Callable[[list[int]], int | None],
    temperature: float,
    top_k: int = 0,
    top_p: float = 1.0,
    vocab: int,
    anyone: Callable[[bool], bool] = bool,
) -> Samples:
    """Sample each row with its entry of `seeds`, and note each token's log-probability."""
    seeds = seeds.flatten().to(batch.rows.device)

    def pick(step: int, logits: Tensor) -> tuple[Tensor, Tensor]:
        return sample(
            logits,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seeds=batch.select(seeds),
            step=step,
            return_logprobs=True,
        )

    return complete(
        batch,
        pick,
        lambda _, ids: stop(ids),
        max_new_tokens=max_new_tokens,
        vocab=vocab,
        anyone=anyone,
    )
