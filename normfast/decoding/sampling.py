"""Sampling completions of lists of tokens, with their log-probabilities."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from normfast.decoding.batch import Batch, Move, decode
from normfast.decoding.decoder import Decoder
from normfast.ops.sample import sample


class Samples(NamedTuple):
    """R completions, with each prompt's samples next to each other."""

    ids: list[list[int]]
    logprobs: Tensor  # of every token in `ids`, one row after another
    tokens: Tensor  # [S]: what was fed to the model, by slot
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
) -> Samples:
    """Sample a completion for each of the [len(prompts), samples] `seeds`, from ids below `vocab`.

    `stop(ids)` gives a finished completion's length. Its row then leaves the batch.
    """
    samples, seeds = seeds.shape[1], seeds.flatten().to(decoder.device)
    batch = Batch(decoder, prompts, samples, max_new_tokens)
    ids: list[list[int]] = [[] for _ in range(len(seeds))]
    logprobs = torch.empty(len(seeds), max_new_tokens, device=decoder.device)

    def choose(step: int, rows: Tensor, logits: Tensor) -> Move | None:
        tokens, logprobs[rows, step] = sample(
            logits[:, :vocab],
            temperature=temperature,
            seeds=seeds[rows],
            step=step,
            return_logprobs=True,
        )
        going = []
        for i, (row, token) in enumerate(zip(rows.tolist(), tokens.tolist(), strict=True)):
            if token < 0:
                raise ValueError(f"row {row} of the logits has a NaN, a +inf or only -inf")
            ids[row].append(token)
            if (length := stop(ids[row])) is None:
                going.append(i)
            else:
                del ids[row][length:]
        return Move(rows[going], tokens[going]) if going and step + 1 < max_new_tokens else None

    decode(batch, choose)
    kept = torch.cat([logprobs[row, : len(completion)] for row, completion in enumerate(ids)])
    return Samples(ids, kept, batch.cache.tokens[: batch.cache.used], batch.cache.table)
