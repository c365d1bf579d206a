"""What a process keeps of its own rollouts, to read them again in each update."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from normfast.decoding.language_model import LanguageModel
from normfast.decoding.replay import Replay, Rows
from normfast.out_of_memory import SCORING, explain_out_of_memory

# In one pass. On a CPU, more would be no faster, and their activations would leave the cache.
_CPU_TOKENS = 512


@dataclass(frozen=True)
class Replays:
    model: LanguageModel
    prompts: Rows  # one for each completion
    completions: Rows
    kept: tuple[Tensor, Tensor] | None  # as for `PackedReplay`
    micro_batch_size: int | None  # None takes whole prompts' samples, up to about `_CPU_TOKENS`

    def _micro_batches(self, rows: Sequence[int]) -> Iterator[Sequence[int]]:
        if size := self.micro_batch_size:
            yield from (rows[first : first + size] for first in range(0, len(rows), size))
            return
        chosen: list[int] = []
        tokens = 0
        for prompt, samples in itertools.groupby(rows, self.prompts.__getitem__):
            group = list(samples)
            size = len(prompt) + sum(len(self.completions[row]) for row in group)
            if chosen and tokens + size > _CPU_TOKENS:
                yield chosen
                chosen, tokens = [], 0
            chosen, tokens = chosen + group, tokens + size
        if chosen:
            yield chosen

    def of(self, rows: Sequence[int]) -> Iterator[tuple[Sequence[int], Replay]]:
        """Yield each micro-batch of these rows, with its replay."""
        for chosen in self._micro_batches(rows):
            kept = self.kept and (self.kept[0], self.kept[1][list(chosen)])
            prompts = [self.prompts[row] for row in chosen]
            yield chosen, self.model.replay(prompts, [self.completions[x] for x in chosen], kept)

    def __iter__(self) -> Iterator[Replay]:
        return (replay for _, replay in self.of(range(len(self.prompts))))

    @torch.no_grad()
    def logprobs(self, truncated: bool = False) -> Tensor:
        """Return the [T] log-probabilities of all the tokens, under the model's current weights."""
        with explain_out_of_memory(SCORING):
            return torch.cat([self.model.logprobs(x, truncated) for x in self]).cpu()
