"""The model in training, and the starting model that it contains.

Only the last block learns. Below it the policy and the reference are one network, so a rollout
keeps that network's output, and scoring it again, under either, runs the last block alone.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from normfast.decoding.sampling import sample_completions
from normfast.decoding.stopping import Stop
from normfast.settings import Settings
from normfast.train import anatomy
from normfast.train.language_model import LanguageModel, frozen
from normfast.train.one_head import head_masks
from normfast.train.rollouts import Replay, Rollouts


def _eos_ids(model: Any, tokenizer: Any) -> set[int]:
    listed = model.generation_config.eos_token_id
    return {tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])} - {None}


@contextmanager
def borrow(model: Any, tokenizer: Any, settings: Settings) -> Iterator["Policy"]:
    """`model` as a policy. Dropout would part it from the reference. Only its weights change."""
    with frozen(model) as inner:
        yield Policy(inner, tokenizer, settings)


class Policy(LanguageModel):
    def __init__(self, model: Any, tokenizer: Any, settings: Settings) -> None:
        super().__init__(model, tokenizer, settings.temperature)
        self._settings, top = settings, anatomy.find_blocks(model)[-1]
        self._masks = head_masks(top, model.config) if settings.trainable == "one-head" else {}
        trained = {p.requires_grad_(True) for p in self._masks or top.parameters()}
        self.parameters = {name: p for name, p in model.named_parameters() if p in trained}
        self.weights = {name: p.data for name, p in self.parameters.items()}
        self.reference = {name: weight.clone() for name, weight in self.weights.items()}
        for block in self._lower_blocks[-1:]:
            self._decoder.keep(block)
        self._stop = Stop(tokenizer, _eos_ids(model, tokenizer), settings.stop == "sentence")
        self._is_content = functools.cache(lambda token: bool(self._stop.text([token]).strip()))

    def check(self, prompts: Sequence[str]) -> None:
        """Refuse now the prompts, or the model, that would fail or go wrong during the run."""
        encoded, new, limit = self.encode(prompts), self._settings.max_new_tokens, self.positions
        for prompt, ids in zip(prompts, encoded, strict=True):
            if limit and len(ids) + new - 1 > limit:
                raise ValueError(
                    f"the prompt {prompt[:60]!r} has {len(ids)} tokens; with max_new_tokens={new} "
                    f"that passes the model's {limit} positions. Shorten one or the other"
                )
        self.verify(max(map(len, encoded)) + new)

    def content(self, rows: Sequence[Sequence[int]]) -> list[list[int]]:
        """Each row of ids without its special and blank tokens."""
        return [list(filter(self._is_content, ids)) for ids in rows]

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        """Be the starting model."""
        try:
            for name, parameter in self.parameters.items():
                parameter.data = self.reference[name]
            yield
        finally:
            for name, parameter in self.parameters.items():
                parameter.data = self.weights[name]

    def _is_reference(self) -> bool:
        return all(torch.equal(p, self.reference[name]) for name, p in self.parameters.items())

    @torch.no_grad()
    def roll_out(self, prompts: Sequence[str], seeds: Tensor) -> Rollouts:
        """Sample a completion for each of the [len(prompts), samples] `seeds`."""
        encoded = self.encode(prompts)
        samples = sample_completions(
            self._decoder,
            encoded,
            seeds,
            max_new_tokens=self._settings.max_new_tokens,
            stop=self._stop,
            temperature=self._settings.temperature,
            vocab=self._vocab,
        )
        rows = [i for i in range(len(prompts)) for _ in range(seeds.shape[1])]
        starts = [len(encoded[i]) for i in rows]
        replay = Replay.from_slots(samples.tokens, samples.table, starts, samples.ids, samples.kept)
        # Before the first update the two are one, and rounding must not be mistaken for a signal.
        reference_logprobs = samples.logprobs
        if not self._is_reference():
            with self.as_reference():
                reference_logprobs = self.logprobs(replay)
        return Rollouts(
            prompts=[prompts[i] for i in rows],
            completions=[self._stop.text(ids) for ids in samples.ids],
            completion_ids=samples.ids,
            content_ids=self.content(samples.ids),
            logprobs=samples.logprobs,
            reference_logprobs=reference_logprobs,
            replay=replay,
        )

    def weighted_loss(self, rollouts: Rollouts, weights: Tensor) -> Tensor:
        """The sum of [T] `weights` times cross-entropies. A sum, so that batches may be split."""
        return self.loss(rollouts.replay, weights, "sum")

    def confine_gradients(self) -> None:
        """Zero them where a parameter does not learn. Adam then leaves those weights alone."""
        for parameter, mask in self._masks.items():
            if parameter.grad is not None:
                parameter.grad.mul_(mask)
