"""The sampling loop."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from normfast.decoding.attention import Sequences, Step
from normfast.decoding.cache import Cache
from normfast.decoding.decoder import Decoder
from normfast.ops.sample import sample


class Samples(NamedTuple):
    """R completions, with each prompt's samples next to each other."""

    ids: list[list[int]]
    logprobs: Tensor  # of every token in `ids`, one row after another
    tokens: Tensor  # [S]: what was fed to the model, by slot
    table: Tensor  # [R, L]: each row's slots, its prompt's first


def prefill(decoder: Decoder, cache: Cache, samples: int) -> Tensor:
    """Read each prompt once, and return the first logits of all its rows."""
    table, lengths = cache.table[::samples], cache.lengths[::samples]
    layout = Sequences(table, lengths, cache)
    logits = decoder(cache.tokens[: cache.used], layout, wanted=lengths.cumsum(0) - 1)
    return logits.repeat_interleave(samples, 0)


def decode_one_token(decoder: Decoder, cache: Cache, rows: Tensor, tokens: Tensor) -> Tensor:
    cache.append(rows, tokens)
    return decoder(tokens, Step(cache, rows))


@torch.no_grad()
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
    cache = Cache(prompts, samples, max_new_tokens, decoder.device)
    ids: list[list[int]] = [[] for _ in range(len(seeds))]
    logprobs = torch.empty(len(seeds), max_new_tokens, device=decoder.device)
    rows = torch.arange(len(seeds), device=decoder.device)

    logits = prefill(decoder, cache, samples)
    for step in range(max_new_tokens):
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
        if not going or step + 1 == max_new_tokens:
            break
        rows = rows[going]
        logits = decode_one_token(decoder, cache, rows, tokens[going])

    kept = torch.cat([logprobs[row, : len(completion)] for row, completion in enumerate(ids)])
    return Samples(ids, kept, cache.tokens[: cache.used], cache.table)
