"""A model that completes prompts under a run's sampling settings."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from normfast.data.prompts import Prompt
from normfast.decoding.batch import Batch
from normfast.decoding.language_model import LanguageModel
from normfast.decoding.sampling import sample_completions
from normfast.decoding.stopping import Sentence, Stop
from normfast.evaluation.completions import Completions
from normfast.evaluation.config import Sampling, SamplingOptions
from normfast.models.replies import Reply, reply_tokens
from normfast.models.structure import context_length
from normfast.models.tokens import encode_prompts, eos_ids
from normfast.out_of_memory import SAMPLING, explain_out_of_memory
from normfast.settings import TEXT_TOKENS


def stopping_settings(
    options: SamplingOptions,
    prompts: Sequence[str],
    models: Sequence[tuple[Any, Any]],
    stored: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Return `stop` and `max_new_tokens`, with their defaults worked out.

    Text is continued by a sentence, and chats get whole answers, as far as the context allows.

    Args:
        models: each model that will complete the `prompts`, with its tokenizer.
        stored: the settings of a run that resumes, which take the place of the defaults.
    """
    stop, tokens = options.stop, options.max_new_tokens
    has_chats = any(Prompt.of(prompt).messages for prompt in prompts)
    if stop == "auto":
        default = None if has_chats and options.sentences == 1 else "sentence"
        stop = stored["stop"] if stored else default
    if tokens is None and stored:
        tokens = stored["max_new_tokens"]
    if tokens is None and has_chats and stop is None:
        tokens = min(_whole_answer_tokens(*pair, prompts) for pair in models)
    return {"stop": stop, "max_new_tokens": tokens or TEXT_TOKENS}


def _whole_answer_tokens(model: Any, tokenizer: Any, prompts: Sequence[str]) -> int:
    longest = max(map(len, encode_prompts(model, tokenizer, prompts)))
    return reply_tokens(tokenizer, (context_length(model) or math.inf) - longest)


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
        return max(map(len, encoded)) + new

    def content(self, rows: Sequence[Sequence[int]]) -> list[list[int]]:
        """Return each row of ids without its special and blank tokens."""
        return [list(filter(self._is_content, ids)) for ids in rows]

    def complete(self, prompts: Sequence[str], seeds: Tensor) -> Completions:
        """Sample a completion for each of the [len(prompts), samples] `seeds`."""
        return self._sample(prompts, self.encode_prompts(prompts), seeds)[0]

    def _read(
        self, prompt: Prompt, prompt_ids: list[int], ids: list[int]
    ) -> tuple[list[Sentence], list[int]]:
        """Return a completion's sentences, and the tokens of their text. Neither has thoughts."""
        if not prompt.messages:
            return self._stop.split(ids), ids
        reply = Reply(self.tokenizer, prompt, prompt_ids)
        answer = reply.read(ids).answer
        whole = [Sentence(answer, len(ids), reply.message(ids))]
        if answer.strip() != self._stop.decode(ids).strip():  # a part of the reply is no answer
            return whole, self.tokenizer.encode(answer, add_special_tokens=False)
        if not self.sampling.stop:
            return whole, ids
        first, *rest = self._stop.split(ids)
        if not answer.startswith(" "):  # SentencePiece's mark of a first word
            first = first._replace(text=first.text.removeprefix(" "))
        return [first, *rest], ids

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
        read = [
            self._read(Prompt.of(prompts[i // samples]), encoded[i // samples], ids)
            for i, ids in enumerate(rows)
        ]
        completions = Completions(
            prompts=[prompt for prompt in prompts for _ in range(samples)],
            completions=["".join(x.text for x in sentences) for sentences, _ in read],
            completion_ids=rows,
            content_ids=self.content([ids for _, ids in read]),
            sentences=[sentences for sentences, _ in read],
            logprobs=logprobs.cpu(),
        )
        return completions, batch
