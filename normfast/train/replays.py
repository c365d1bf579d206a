"""What a process keeps of its own rollouts, to read them again in each update."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from normfast.decoding.language_model import LanguageModel
from normfast.decoding.replay import Replay, Rows
from normfast.out_of_memory import SCORING, explain_out_of_memory


@dataclass(frozen=True)
class Replays:
    model: LanguageModel
    prompts: Rows  # one for each completion
    completions: Rows
    kept: tuple[Tensor, Tensor] | None  # as for `PackedReplay`
    micro_batch_size: int | None

    def of(self, rows: Sequence[int]) -> Iterator[tuple[Sequence[int], Replay]]:
        """Yield each micro-batch of these rows, with its replay."""
        size = self.micro_batch_size or len(self.prompts)
        for chosen in (rows[first : first + size] for first in range(0, len(rows), size)):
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
