"""A model that completes prompts under a run's sampling settings."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from normfast.data.prompts import Prompt
from normfast.decoding.batch import Batch
from normfast.decoding.language_model import LanguageModel
from normfast.decoding.sampling import sample_completions
from normfast.decoding.stopping import Stop
from normfast.evaluation.completions import Completions
from normfast.evaluation.config import Sampling
from normfast.models.tokens import eos_ids
from normfast.notices import warn
from normfast.out_of_memory import SAMPLING, explain_out_of_memory


class Completer(LanguageModel):
    """`options` are those of `LanguageModel`."""

    def __init__(self, model: Any, tokenizer: Any, sampling: Sampling, **options: Any) -> None:
        super().__init__(
            model, tokenizer, **sampling.values("temperature", "top_k", "top_p"), **options
        )
        self.sampling = sampling
        sentences = sampling.sentences if sampling.stop else 0
        self._stop = Stop(
            tokenizer, eos_ids(model, tokenizer), sentences, sampling.stop_strings or ()
        )
        self._is_content = functools.cache(lambda token: bool(self._stop.text([token]).strip()))

    def check(self, prompts: Sequence[str]) -> int:
        """Refuse now any prompt that would fail later, and return the most tokens of any row."""
        encoded, new = self.encode_prompts(prompts), self.sampling.max_new_tokens
        for prompt, ids in zip(prompts, encoded, strict=True):
            if self.positions and len(ids) + new - 1 > self.positions:
                raise ValueError(
                    f"{Prompt.of(prompt).where}: the prompt {prompt[:60]!r} has {len(ids)} tokens; "
                    f"with max_new_tokens={new} that passes the model's {self.positions} "
                    "positions. Shorten one or the other"
                )
        are_chats = any(Prompt.of(prompt).messages for prompt in prompts)
        if are_chats and self.sampling.stop and self.sampling.sentences == 1:
            warn(
                "the prompts are chats, and each answer is cut after its first sentence: "
                "for whole answers, pass stop=None (--stop none)"
            )
        return max(map(len, encoded)) + new

    def content(self, rows: Sequence[Sequence[int]]) -> list[list[int]]:
        """Return each row of ids without its special and blank tokens."""
        return [list(filter(self._is_content, ids)) for ids in rows]

    def complete(self, prompts: Sequence[str], seeds: Tensor) -> Completions:
        """Sample a completion for each of the [len(prompts), samples] `seeds`."""
        return self._sample(prompts, self.encode_prompts(prompts), seeds)[0]

    def _sample(
        self,
        prompts: Sequence[str],
        encoded: list[list[int]],
        seeds: Tensor,
        anyone: Callable[[bool], bool] = bool,
    ) -> tuple[Completions, Batch]:
        samples, new = seeds.shape[1], self.sampling.max_new_tokens
        with explain_out_of_memory(SAMPLING):
            batch = self.start(encoded, samples, new)
            rows, logprobs = sample_completions(
                batch,
                seeds,
                max_new_tokens=new,
                stop=self._stop,
                temperature=self.temperature,
                top_k=self.top_k,
                top_p=self.top_p,
                vocab=self.vocab,
                anyone=anyone,
            )
        completions = Completions(
            prompts=[prompt for prompt in prompts for _ in range(samples)],
            completions=list(map(self._stop.text, rows)),
            completion_ids=rows,
            content_ids=self.content(rows),
            sentences=list(map(self._stop.split, rows)),
            logprobs=logprobs.cpu(),
        )
        return completions, batch
