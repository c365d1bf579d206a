"""One batch of sampled completions, with what is needed to score it again."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from normfast.data.prompts import Prompt
from normfast.decoding.attention import Sequences
from normfast.decoding.stopping import Sentence
from normfast.out_of_memory import REWARDING, explain_out_of_memory
from normfast.rewards.function import Rewards


@dataclass(frozen=True, kw_only=True)
class Replay:
    """The N distinct tokens that were read, and the T predictions that were sampled from."""

    layout: Sequences
    tokens: Tensor  # [N]
    hidden: Tensor | None  # [1, N, H]: the output of the blocks that do not learn, if it was kept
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


def score(rewards: Rewards, rows: Iterable[tuple[str, list[Sentence], list[int]]]) -> Tensor:
    """[S, K]: each sentence under each reward. Its prompt includes the sentences before it."""
    prompts, texts, ids = [], [], []
    for prompt, sentences, left in rows:
        said = ""
        for text, tokens in sentences:
            prompts.append(Prompt.of(prompt).continued(said))
            texts.append(text)
            ids.append(left[:tokens])
            said, left = said + text, left[tokens:]
    with explain_out_of_memory(REWARDING):
        return rewards(prompts, texts, ids)


@dataclass(frozen=True, kw_only=True)
class Rollouts:
    """R rows, each prompt's samples together, of S sentences and T tokens in all.

    Values for sentences and tokens are flat, unpadded and on the CPU.
    """

    prompts: list[str]
    completions: list[str]
    completion_ids: list[list[int]]  # with the EOS, if one was sampled
    content_ids: list[list[int]]  # without special or blank tokens, which must not pass for length
    sentences: list[list[Sentence]]  # what is judged by itself: a whole completion, as a rule
    logprobs: Tensor  # [T], under the policy
    reference_logprobs: Tensor  # [T], under the starting model
    replays: list[Replay]  # one for each micro-batch of rows

    @classmethod
    def join(cls, parts: Sequence["Rollouts"], rows: int) -> "Rollouts":
        """The first `rows` of the parts', with no replays."""
        lists = ("prompts", "completions", "completion_ids", "content_ids", "sentences")
        fields: dict[str, Any] = {
            name: [x for part in parts for x in getattr(part, name)][:rows] for name in lists
        }
        tokens = sum(map(len, fields["completion_ids"]))
        for name in ("logprobs", "reference_logprobs"):
            fields[name] = torch.cat([getattr(part, name) for part in parts])[:tokens]
        return cls(**fields, replays=[])

    def score(self, rewards: Rewards) -> Tensor:
        return score(rewards, zip(self.prompts, self.sentences, self.completion_ids, strict=True))

    @cached_property
    def token_counts(self) -> Tensor:
        return torch.tensor([len(ids) for ids in self.completion_ids])

    @cached_property
    def sentence_counts(self) -> Tensor:
        return torch.tensor([len(row) for row in self.sentences])

    @cached_property
    def sentence_tokens(self) -> Tensor:
        return torch.tensor([sentence.tokens for row in self.sentences for sentence in row])

    @cached_property
    def lengths(self) -> Tensor:
        return torch.tensor([len(ids) for ids in self.content_ids], dtype=torch.float64)

    @cached_property
    def log_ratios(self) -> Tensor:
        """[R]: log policy - log reference. Its mean estimates the KL divergence of a completion."""
        return self.row_sums(self.logprobs - self.reference_logprobs)

    def row_sums(self, values: Tensor) -> Tensor:
        """[T] to [R]."""
        return torch.segment_reduce(values.double(), "sum", lengths=self.token_counts)

    def sentence_sums(self, values: Tensor) -> Tensor:
        """[T] to [S]."""
        return torch.segment_reduce(values.double(), "sum", lengths=self.sentence_tokens)

    def worst(self, values: Tensor) -> Tensor:
        """[S, ...] to [R, ...], passing over the NaNs of rewards that do not apply."""
        lowest = torch.segment_reduce(
            values.nan_to_num(torch.inf), "min", lengths=self.sentence_counts
        )
        return lowest.masked_fill(lowest.isinf(), torch.nan)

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
        """[R] to [S]."""
        return values.repeat_interleave(self.sentence_counts)

    def per_token(self, values: Tensor) -> Tensor:
        """[S] to [T]."""
        return values.float().repeat_interleave(self.sentence_tokens)
