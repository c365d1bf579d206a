"""One step's sampled completions, with all that an objective may read of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from normfast.evaluation.completions import Completions
from normfast.evaluation.guards import History
from normfast.train.holding import Traits
from normfast.train.replays import Replays


@dataclass(frozen=True, kw_only=True)
class Rollouts(Completions):
    """A step's R completions, from all the processes, with each prompt's samples together.

    They have S sentences and T tokens in all. Values for those are flat, unpadded and on the CPU.
    Besides the attributes below, `rewards` and `token_counts` have a value for each row.
    `per_token` repeats [R] values for their rows' tokens, and `row_sums` adds up [T] in each row.

    Attributes:
        prompts: R texts.
        completions: R texts.
        completion_ids: R lists, each with its EOS if one was sampled.
        content_ids: the same, without special or blank tokens.
        sentences: each row's parts that were rewarded separately. As a rule there is one.
        logprobs: [T], under the policy that sampled them.
        reference_logprobs: [T], under the starting model, unless the objective needs none.
        truncated: [R] flags of the completions that `max_new_tokens` cut off.
        replays: for normfast's own use.
        sentence_rewards: [S], with a NaN where no reward applied. A row has its lowest.
        samples_per_prompt: how many consecutive rows have each prompt.
        history: the metrics of the earlier steps.
        traits: with `hold_guards`, what the guards watch in each row.
    """

    reference_logprobs: Tensor | None
    truncated: Tensor
    replays: Replays | None = None  # only in the process that sampled all the rows
    # These are filled in once the rows are scored.
    sentence_rewards: Tensor = field(default_factory=Tensor)  # [S]
    samples_per_prompt: int = 1
    history: History = ()
    traits: Traits | None = None  # with `hold_guards`

    @classmethod
    def join(cls, parts: Sequence["Rollouts"], rows: int) -> "Rollouts":
        """Concatenate `parts`, without their rewards or replays, and keep the first `rows`."""
        lists = ("prompts", "completions", "completion_ids", "content_ids", "sentences")
        fields: dict[str, Any] = {
            name: [x for part in parts for x in getattr(part, name)][:rows] for name in lists
        }
        tokens = sum(map(len, fields["completion_ids"]))
        for name, size in {
            "logprobs": tokens,
            "reference_logprobs": tokens,
            "truncated": rows,
        }.items():
            values = [getattr(part, name) for part in parts]
            fields[name] = None if values[0] is None else torch.cat(values)[:size]
        return cls(**fields)

    @cached_property
    def rewards(self) -> Tensor:
        """Each row's reward, which is that of its worst sentence."""
        return self.worst(self.sentence_rewards)

    @property
    def reference(self) -> Tensor:
        if self.reference_logprobs is None:
            raise ValueError("the objective reads the reference model, so set needs_reference=True")
        return self.reference_logprobs

    @cached_property
    def sentence_tokens(self) -> Tensor:
        return torch.tensor([sentence.tokens for row in self.sentences for sentence in row])

    @cached_property
    def lengths(self) -> Tensor:
        return torch.tensor([len(ids) for ids in self.content_ids], dtype=torch.float64)

    @cached_property
    def kl_estimates(self) -> Tensor:
        """Each row's log policy - log reference, whose mean estimates the KL divergence."""
        return self.row_sums(self.logprobs - self.reference)

    @cached_property
    def fluency(self) -> Tensor:
        """Each row's mean log-probability under the starting model."""
        return self.row_sums(self.reference) / self.token_counts.clamp(min=1)

    def row_sums(self, values: Tensor) -> Tensor:
        """Sum [T] values for tokens over each of the R rows, in fp64."""
        return torch.segment_reduce(values.double(), "sum", lengths=self.token_counts)

    def sentence_sums(self, values: Tensor) -> Tensor:
        """Sum [T] values for tokens over each of the S sentences."""
        return torch.segment_reduce(values.double(), "sum", lengths=self.sentence_tokens)

    def _by_prompt(self, values: Tensor, samples: int) -> list[Tensor]:
        return list(values.split(self.sentence_counts.view(-1, samples).sum(1).tolist()))

    def fill_unscored(self, rewards: Tensor, samples: int) -> Tensor:
        """Give each NaN among [S] rewards its prompt's mean, or 0 if that has none."""
        groups = self._by_prompt(rewards, samples)
        return torch.cat([x.nan_to_num(x.nanmean().nan_to_num().item()) for x in groups])

    def tied_share(self, rewards: Tensor, samples: int) -> float:
        """Return the share of prompts whose sentences all have the same one of the [S] rewards."""
        return fmean(bool(x.min() == x.max()) for x in self._by_prompt(rewards, samples))

    def per_sentence(self, values: Tensor) -> Tensor:
        """Repeat each of the [R] values for each sentence of its row."""
        return values.repeat_interleave(self.sentence_counts)

    def per_token_of_sentence(self, values: Tensor) -> Tensor:
        """Repeat each of the [S] values for each token of its sentence."""
        return values.float().repeat_interleave(self.sentence_tokens)

    def per_token(self, values: Tensor) -> Tensor:
        """Repeat each of the [R] values for each token of its row."""
        return values.repeat_interleave(self.token_counts)
