"""The model in training, which can also act as its own reference model.

Below the trainable blocks, the policy and the reference are one network. So a packed rollout keeps
that network's output, and scoring it again, under either model, runs only the blocks above.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from normfast.decoding.language_model import frozen
from normfast.decoding.packed import KEPT
from normfast.decoding.packed_batch import PackedBatch
from normfast.distributed import ALONE, ProcessGroup
from normfast.evaluation.comparison import Judged, Side, judge
from normfast.evaluation.completer import Completer
from normfast.interrupts import uninterrupted
from normfast.models.shallow_copy import replaced
from normfast.out_of_memory import SCORING, explain_out_of_memory
from normfast.rewards.function import Rewards
from normfast.train import trainable
from normfast.train.config import Memory, Settings
from normfast.train.replays import Replays
from normfast.train.rollouts import Rollouts
from normfast.train.weights import DTYPES, CopiedWeights, Weights


@contextmanager
def borrow(
    model: Any,
    tokenizer: Any,
    settings: Settings,
    memory: Memory = Memory(),  # noqa: B008
    processes: ProcessGroup = ALONE,
) -> Iterator["Policy"]:
    """Use `model` as a policy, with dropout off. Afterwards, only its weights have changed."""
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


class Policy(Completer):
    def __init__(
        self, weights: Weights, tokenizer: Any, settings: Settings, memory: Memory
    ) -> None:
        super().__init__(
            weights.model,
            tokenizer,
            settings,
            sharded_from=weights.source if memory.fsdp else None,
            recompute=memory.gradient_checkpointing,
        )
        self.weights, self.processes, self.memory = weights, weights.processes, memory
        self._base_layers: dict[Any, Any] = {}  # of an adapter that this run added
        if (packed := self.decoders[0].packed) is not None:
            if weights.trainable.shared_blocks:
                packed.keep_output(weights.trainable.shared_blocks)
            layers = packed.model.modules() if weights.trainable.adapter else ()
            self._base_layers = {x: x.base_layer for x in layers if hasattr(x, "lora_A")}
        self.decoders[0].keep_graphs()

    def check(self, prompts: Sequence[str]) -> int:
        longest = super().check(prompts)
        if self.memory.fsdp and not self.decoder(longest).way.may_pad:
            raise ValueError(
                f"fsdp needs one forward pass for all of a process's prompts, and padding may "
                f"change the logits of {type(self.model).__name__}: train without fsdp"
            )
        return longest

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        """Act as the starting model. A new adapter starts at zero, so its layers are skipped."""
        decoder = self.decoders[0]
        graphs, decoder.graphs = decoder.graphs, None  # they hold the policy's layers and weights
        try:
            with self.weights.as_reference(), replaced(self._base_layers):
                yield
        finally:
            decoder.graphs = graphs

    @torch.no_grad()
    def roll_out(
        self, prompts: Sequence[str], seeds: Tensor, with_reference: bool = True
    ) -> Rollouts:
        """Sample a completion for each of the [len(prompts), samples] `seeds`."""
        encoded, anyone = self.encode_prompts(prompts), self.processes.any
        sampled, batch = self._sample(prompts, encoded, seeds, anyone if self.memory.fsdp else bool)
        ids, is_packed, kept = sampled.completion_ids, isinstance(batch, PackedBatch), None
        if isinstance(batch, PackedBatch) and KEPT in batch.cache.layers:
            (states,) = batch.cache.layers[KEPT]  # a GPU's next batch may use the same memory
            kept = states if states.is_cpu else states.clone(), batch.cache.table
        del batch  # and its KV cache
        contexts = [x for x in encoded for _ in range(seeds.shape[1])]
        is_whole = self.memory.fsdp or self.model.device.type != "cpu"
        size = self.memory.micro_batch_size or (len(ids) if is_whole else None)
        replays = Replays(self, contexts, ids, kept, size)

        # With its own cache, a model may not give quite the logits of its whole forward pass.
        logprobs = sampled.logprobs if is_packed else replays.logprobs()
        # Before the first update the two are one, and rounding must not be mistaken for a signal.
        reference_logprobs = logprobs if with_reference else None
        if with_reference and not self.weights.is_reference():
            with self.as_reference():
                reference_logprobs = replays.logprobs()
        most = self.sampling.max_new_tokens
        truncated = torch.tensor([len(x) == most and self._stop(x) is None for x in ids])
        fields = vars(replace(sampled, logprobs=logprobs))
        return Rollouts(
            **fields, reference_logprobs=reference_logprobs, truncated=truncated, replays=replays
        )

    def sides(self, rewards: Rewards) -> list[Side]:
        """Return the two sides of an evaluation: the starting model, and the policy."""

        def after(prompts: Sequence[str], seeds: Tensor) -> list[Judged]:
            rollouts = self.roll_out(prompts, seeds)
            logprobs = rollouts.reference.split(rollouts.token_counts.tolist())
            return judge(rollouts, rewards, rollouts.content_ids, logprobs)

        def before(prompts: Sequence[str], seeds: Tensor) -> list[Judged]:
            with self.as_reference():
                return after(prompts, seeds)

        return [before, after]

    def backward(self, rollouts: Rollouts, weights: Tensor) -> None:
        """Accumulate the gradient of the sum of [T] `weights` times the cross-entropies.

        Those are under the distribution that was sampled from. A row that weighs nothing is not
        read, unless the processes share the model and so must make the same passes.
        """
        parts, replays = weights.split(rollouts.token_counts.tolist()), rollouts.replays
        assert replays is not None
        rows = [row for row, part in enumerate(parts) if self.memory.fsdp or part.any()]
        with explain_out_of_memory(SCORING):
            for chosen, replay in replays.of(rows):
                own = torch.cat([parts[row] for row in chosen]).to(self.model.device)
                self.loss(replay, own, "sum", truncated=True).backward()
                self.weights.collect()
