"""One batch of sampled completions, with what is needed to score it again."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from normfast.decoding.replay import Replay
from normfast.evaluation.completions import Completions
from normfast.train.holding import Traits


@dataclass(frozen=True, kw_only=True)
class Rollouts(Completions):
    reference_logprobs: Tensor  # [T], under the starting model
    replays: list[Replay]  # one for each micro-batch of rows
    traits: Traits | None = None  # with `hold_guards`, once the rows are scored

    @classmethod
    def join(cls, parts: Sequence["Rollouts"], rows: int) -> "Rollouts":
        """Concatenate `parts`, without their replays, and keep the first `rows`."""
        lists = ("prompts", "completions", "completion_ids", "content_ids", "sentences")
        fields: dict[str, Any] = {
            name: [x for part in parts for x in getattr(part, name)][:rows] for name in lists
        }
        tokens = sum(map(len, fields["completion_ids"]))
        for name in ("logprobs", "reference_logprobs"):
            fields[name] = torch.cat([getattr(part, name) for part in parts])[:tokens]
        return cls(**fields, replays=[])

    @cached_property
    def sentence_tokens(self) -> Tensor:
        return torch.tensor([sentence.tokens for row in self.sentences for sentence in row])

    @cached_property
    def lengths(self) -> Tensor:
        return torch.tensor([len(ids) for ids in self.content_ids], dtype=torch.float64)

    @cached_property
    def kl_estimates(self) -> Tensor:
        """Each row's log policy - log reference, whose mean estimates the KL divergence."""
        return self.row_sums(self.logprobs - self.reference_logprobs)

    @cached_property
    def fluency(self) -> Tensor:
        """Each row's mean log-probability under the starting model."""
        return self.row_sums(self.reference_logprobs) / self.token_counts.clamp(min=1)

    def row_sums(self, values: Tensor) -> Tensor:
        """Sum [T] values for tokens over each of the R rows."""
        return torch.segment_reduce(values.double(), "sum", lengths=self.token_counts)

    def sentence_sums(self, values: Tensor) -> Tensor:
        """Sum [T] values for tokens over each of the S sentences."""
        return torch.segment_reduce(values.double(), "sum", lengths=self.sentence_tokens)

    def _by_prompt(self, values: Tensor, samples: int) -> list[Tensor]:
        return list(values.split(self.sentence_counts.view(-1, samples).sum(1).tolist()))

    def fill_unscored(self, rewards: Tensor, samples: int) -> Tensor:
        """Give each NaN among [S] rewards its prompt's mean, so that it has no advantage."""
        groups = self._by_prompt(rewards, samples)
        return torch.cat([x.nan_to_num(x.nanmean().nan_to_num().item()) for x in groups])

    def tied_share(self, rewards: Tensor, samples: int) -> float:
        """Return the share of prompts whose sentences all have the same one of the [S] rewards."""
        return fmean(bool(x.min() == x.max()) for x in self._by_prompt(rewards, samples))

    def per_sentence(self, values: Tensor) -> Tensor:
        """Repeat each of the [R] values for each sentence of its row."""
        return values.repeat_interleave(self.sentence_counts)

    def per_token(self, values: Tensor) -> Tensor:
        """Repeat each of the [S] values for each token of its sentence."""
        return values.float().repeat_interleave(self.sentence_tokens)
