"""A batch of sampled completions, and their rewards."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from normfast.data.prompts import Prompt
from normfast.decoding.stopping import Sentence
from normfast.out_of_memory import REWARDING, explain_out_of_memory
from normfast.rewards.function import Rewards


def score(rewards: Rewards, rows: Iterable[tuple[str, list[Sentence], list[int]]]) -> Tensor:
    """Return [S, K] scores of each sentence, whose prompt includes the sentences before it."""
    prompts, texts, ids, messages = [], [], [], []
    for prompt, sentences, left in rows:
        said = ""
        for text, tokens, message in sentences:
            prompts.append(Prompt.of(prompt).continued(said))
            texts.append(text)
            ids.append(left[:tokens])
            messages.append(message)
            said, left = said + text, left[tokens:]
    with explain_out_of_memory(REWARDING):
        return rewards(prompts, texts, ids, messages)


@dataclass(frozen=True, kw_only=True)
class Completions:
    """R rows, with each prompt's samples together, of S sentences and T tokens in all.

    Values for sentences and tokens are flat, unpadded and on the CPU.
    """

    prompts: list[str]
    completions: list[str]  # for a chat, the answer without any thoughts
    completion_ids: list[list[int]]  # with the EOS, if one was sampled
    content_ids: list[list[int]]  # without thoughts, special or blank tokens, which are no length
    sentences: list[list[Sentence]]  # what is judged by itself: a whole completion, as a rule
    logprobs: Tensor  # [T], under the model that sampled them

    def score(self, rewards: Rewards) -> Tensor:
        """Return the [S, K] scores of each sentence under each of the K rewards."""
        return score(rewards, zip(self.prompts, self.sentences, self.completion_ids, strict=True))

    @cached_property
    def token_counts(self) -> Tensor:
        return torch.tensor([len(ids) for ids in self.completion_ids])

    @cached_property
    def sentence_counts(self) -> Tensor:
        return torch.tensor([len(row) for row in self.sentences])

    def worst(self, values: Tensor) -> Tensor:
        """Reduce [S, ...] values to each row's lowest. A NaN, for "does not apply", is skipped."""
        lowest = torch.segment_reduce(
            values.nan_to_num(torch.inf), "min", lengths=self.sentence_counts
        )
        return lowest.masked_fill(lowest.isinf(), torch.nan)
