"""The model in training, and the starting model that it contains.

Below the blocks that learn, the policy and the reference are one network. So a rollout keeps that
network's output, and scoring it again, under either, runs only the blocks above.
"""

import functools
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from normfast.data.prompts import Prompt
from normfast.decoding.language_model import LanguageModel, frozen
from normfast.decoding.sampling import sample_completions
from normfast.decoding.stopping import Stop
from normfast.distributed import ALONE, ProcessGroup
from normfast.models.shallow_copy import replaced
from normfast.models.tokens import eos_ids
from normfast.out_of_memory import SAMPLING, SCORING, explain_out_of_memory
from normfast.settings import Memory, Settings
from normfast.train import trainable
from normfast.train.interrupts import uninterrupted
from normfast.train.rollouts import Replay, Rollouts
from normfast.train.weights import DTYPES, CopiedWeights, Weights


@contextmanager
def borrow(
    model: Any,
    tokenizer: Any,
    settings: Settings,
    memory: Memory = Memory(),  # noqa: B008
    processes: ProcessGroup = ALONE,
) -> Iterator["Policy"]:
    """`model` as a policy. Dropout would part it from the reference. Only its weights change."""
    with frozen(model) as inner, trainable.choose(inner, settings) as chosen:
        if memory.copies(settings):
            weights: Weights = CopiedWeights(
                inner, chosen, processes, DTYPES[settings.precision], memory.fsdp
            )
        else:
            weights = Weights(inner, chosen, processes)
        try:
            yield Policy(weights, tokenizer, settings, memory)
        finally:
            with uninterrupted():
                weights.publish()


class Policy(LanguageModel):
    def __init__(
        self, weights: Weights, tokenizer: Any, settings: Settings, memory: Memory
    ) -> None:
        model, shared = weights.model, weights.trainable.shared_blocks
        super().__init__(
            model, tokenizer, settings.temperature, shared, memory.gradient_checkpointing
        )
        self.weights, self.processes, self.memory = weights, weights.processes, memory
        self._settings = settings
        for block in self._lower_blocks[-1:]:
            self._decoder.keep(block)
        layers = self._decoder.model.modules() if weights.trainable.adapter else ()
        self._bare = {layer: layer.base_layer for layer in layers if hasattr(layer, "lora_A")}
        sentences = settings.sentences if settings.stop else 0
        self._stop = Stop(tokenizer, eos_ids(model, tokenizer), sentences)
        self._is_content = functools.cache(lambda token: bool(self._stop.text([token]).strip()))

    def check(self, prompts: Sequence[str]) -> None:
        """Refuse now the prompts, or the model, that would fail or go wrong during the run."""
        encoded, new = self.encode_prompts(prompts), self._settings.max_new_tokens
        for prompt, ids in zip(prompts, encoded, strict=True):
            if self.positions and len(ids) + new - 1 > self.positions:
                raise ValueError(
                    f"{Prompt.of(prompt).where}: the prompt {prompt[:60]!r} has {len(ids)} tokens; "
                    f"with max_new_tokens={new} that passes the model's {self.positions} "
                    "positions. Shorten one or the other"
                )
        are_chats = any(Prompt.of(prompt).messages for prompt in prompts)
        if are_chats and self._settings.stop and self._settings.sentences == 1:
            warnings.warn(
                "the prompts are chats, and each answer is cut after its first sentence: "
                "for whole answers, pass stop=None (--stop none)",
                stacklevel=3,
            )
        self.verify(max(map(len, encoded)) + new)

    def content(self, rows: Sequence[Sequence[int]]) -> list[list[int]]:
        """Each row of ids without its special and blank tokens."""
        return [list(filter(self._is_content, ids)) for ids in rows]

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        """Be the starting model, with any adapter that this run added switched off."""
        with self.weights.as_reference(), replaced(self._bare):
            yield

    @torch.no_grad()
    def roll_out(self, prompts: Sequence[str], seeds: Tensor) -> Rollouts:
        """Sample a completion for each of the [len(prompts), samples] `seeds`."""
        encoded = self.encode_prompts(prompts)
        with explain_out_of_memory(SAMPLING):
            samples = sample_completions(
                self._decoder,
                encoded,
                seeds,
                max_new_tokens=self._settings.max_new_tokens,
                stop=self._stop,
                temperature=self._settings.temperature,
                vocab=self._vocab,
                anyone=self.processes.any if self.memory.fsdp else bool,
            )
        rows = [i for i in range(len(prompts)) for _ in range(seeds.shape[1])]
        starts, size = [len(encoded[i]) for i in rows], self.memory.micro_batch_size or len(rows)
        replays = [
            Replay.from_slots(
                samples.tokens, samples.table[x], starts[x], samples.ids[x], samples.kept
            )
            for x in (slice(first, first + size) for first in range(0, len(rows), size))
        ]
        # Before the first update the two are one, and rounding must not be mistaken for a signal.
        reference_logprobs = samples.logprobs
        if not self.weights.is_reference():
            with self.as_reference(), explain_out_of_memory(SCORING):
                reference_logprobs = torch.cat([self.logprobs(replay) for replay in replays])
        return Rollouts(
            prompts=[prompts[i] for i in rows],
            completions=[self._stop.text(ids) for ids in samples.ids],
            completion_ids=samples.ids,
            content_ids=self.content(samples.ids),
            sentences=[self._stop.split(ids) for ids in samples.ids],
            logprobs=samples.logprobs.cpu(),
            reference_logprobs=reference_logprobs.cpu(),
            replays=replays,
        )

    def backward(self, rollouts: Rollouts, weights: Tensor) -> None:
        """Accumulate the gradient of the sum of [T] `weights` times the cross-entropies."""
        parts = weights.to(self.model.device).split([len(x.targets) for x in rollouts.replays])
        with explain_out_of_memory(SCORING):
            for replay, part in zip(rollouts.replays, parts, strict=True):
                self.loss(replay, part, "sum").backward()
                self.weights.collect()
