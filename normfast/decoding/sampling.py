"""Sampling completions of lists of tokens, with their log-probabilities."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from normfast.decoding.batch import Batch, Move, decode
from normfast.decoding.decoder import KEPT, Decoder
from normfast.ops.filters import sampling_fault
from normfast.ops.sample import sample


class Samples(NamedTuple):
    """R completions, with each prompt's samples next to each other."""

    ids: list[list[int]]
    logprobs: Tensor  # of every token in `ids`, one row after another
    tokens: Tensor  # [S]: what was fed to the model, by slot
    kept: Tensor | None  # [S, H]: the states that the decoder was asked to keep
    table: Tensor  # [R, L]: each row's slots, its prompt's first


def sample_completions(
    decoder: Decoder,
    prompts: Sequence[Sequence[int]],
    seeds: Tensor,
    *,
    max_new_tokens: int,
    stop: Callable[[list[int]], int | None],
    temperature: float,
    vocab: int,
    anyone: Callable[[bool], bool] = bool,
) -> Samples:
    """Sample a completion for each of the [len(prompts), samples] `seeds`, from ids below `vocab`.

    `stop(ids)` gives a finished completion's length. On a CPU its row then leaves the batch.
    `anyone(going)` says whether to run another step: processes that share a model run as many.
    """
    samples, seeds = seeds.shape[1], seeds.flatten().to(decoder.device)
    batch = Batch(decoder, prompts, samples, max_new_tokens)
    ids: list[list[int]] = [[] for _ in range(len(seeds))]
    live = set(range(len(seeds)))
    logprobs = torch.empty(len(seeds), max_new_tokens, device=decoder.device)

    def choose(step: int, rows: Tensor, logits: Tensor) -> Move | None:
        tokens, logprobs[rows, step] = sample(
            logits[:, :vocab],
            temperature=temperature,
            seeds=seeds[rows],
            step=step,
            return_logprobs=True,
        )
        places, going = range(len(ids)) if batch.static else rows.tolist(), []
        for i, (row, token) in enumerate(zip(places, tokens.tolist(), strict=True)):
            if row not in live:
                continue
            if token < 0:
                raise sampling_fault(logits[:, :vocab], row)
            ids[row].append(token)
            if (length := stop(ids[row])) is None:
                going.append(i)
            else:
                del ids[row][length:]
                live.remove(row)
        if step + 1 == max_new_tokens or not anyone(bool(going)):
            return None
        going = going or [0]  # a finished row writes on, to keep step with the other processes
        return Move(rows, tokens.clamp(min=0)) if batch.static else Move(rows[going], tokens[going])

    decode(batch, choose)
    cache = batch.cache
    chosen = torch.cat([logprobs[row, : len(completion)] for row, completion in enumerate(ids)])
    (kept,) = cache.layers.get(KEPT, (None,))
    return Samples(ids, chosen, cache.tokens, kept, cache.table)
