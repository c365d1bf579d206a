"""One batch of sampled completions, with what is needed to score it again."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from normfast.decoding.attention import Sequences


@dataclass(frozen=True, kw_only=True)
class Replay:
    """The N distinct tokens that were read, and the T predictions that were sampled from."""

    layout: Sequences
    tokens: Tensor  # [N]
    hidden: Tensor | None  # [1, N, H]: the output of the blocks below the last, if it was kept
    sources: Tensor  # [T]: the token that each prediction follows
    targets: Tensor  # [T]

    @classmethod
    def from_slots(
        cls,
        tokens: Tensor,
        table: Tensor,
        starts: Sequence[int],
        targets: Sequence[Sequence[int]],
        hidden: Tensor | None = None,
    ) -> "Replay":
        """Row r is `tokens[table[r]]`, and predicts `targets[r]` after its first `starts[r]`."""
        first = table.new_tensor(starts) - 1
        lengths = first + table.new_tensor([len(ids) for ids in targets])
        layout = Sequences(table, lengths)
        columns = torch.arange(layout.grid.shape[1], device=table.device)
        return cls(
            layout=layout,
            tokens=tokens[layout.slots],
            hidden=None if hidden is None else hidden[layout.slots][None],
            sources=layout.grid[(columns >= first[:, None]) & (columns < lengths[:, None])],
            targets=table.new_tensor([token for ids in targets for token in ids]),
        )

    @classmethod
    def of(
        cls, rows: Sequence[Sequence[int]], starts: Sequence[int], device: torch.device
    ) -> "Replay":
        """Each row of ids predicts all that follows its first `starts[r]`."""
        tokens = torch.tensor([token for ids in rows for token in ids], device=device)
        sizes = tokens.new_tensor(list(map(len, rows)))
        table = (sizes.cumsum(0) - sizes)[:, None] + torch.arange(
            max(map(len, rows)), device=device
        )
        targets = [ids[start:] for ids, start in zip(rows, starts, strict=True)]
        return cls.from_slots(tokens, table, starts, targets)


@dataclass(frozen=True, kw_only=True)
class Rollouts:
    """R rows, each prompt's samples together. Values for tokens are flat: [T], unpadded."""

    prompts: list[str]
    completions: list[str]
    completion_ids: list[list[int]]  # with the EOS, if one was sampled
    content_ids: list[list[int]]  # without special or blank tokens, which must not pass for length
    logprobs: Tensor  # [T], under the policy
    reference_logprobs: Tensor  # [T], under the starting model
    replay: Replay

    @cached_property
    def token_counts(self) -> Tensor:
        return torch.tensor([len(ids) for ids in self.completion_ids])

    @cached_property
    def lengths(self) -> Tensor:
        return torch.tensor([len(ids) for ids in self.content_ids], dtype=torch.float64)

    @cached_property
    def log_ratios(self) -> Tensor:
        """[R]: log policy - log reference. Its mean estimates the KL divergence of a completion."""
        return self.row_sums(self.logprobs - self.reference_logprobs)

    def row_sums(self, values: Tensor) -> Tensor:
        """[T] to [R]."""
        return torch.segment_reduce(values.cpu().double(), "sum", lengths=self.token_counts)

    def per_token(self, values: Tensor) -> Tensor:
        """[R] to [T]."""
        return values.float().repeat_interleave(self.token_counts).to(self.logprobs.device)
