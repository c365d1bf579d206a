"""The model in training, and the starting model that it contains.

Only the last block learns. Below it the policy and the reference are one network, so a rollout
keeps that network's output, and scoring it again, under either, runs the last block alone.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from normfast.decoding.attention import Sequences
from normfast.decoding.decoder import Decoder
from normfast.decoding.sampling import Samples, sample_completions
from normfast.decoding.stopping import Stop
from normfast.layers import replaced
from normfast.ops.cross_entropy import scaled_cross_entropy
from normfast.ops.linear_cross_entropy import linear_scaled_cross_entropy
from normfast.settings import Settings
from normfast.train import anatomy
from normfast.train.rollouts import Replay, Rollouts


def _eos_ids(model: Any, tokenizer: Any) -> set[int]:
    listed = model.generation_config.eos_token_id
    return {tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])} - {None}


@contextmanager
def borrow(model: Any, tokenizer: Any, settings: Settings) -> Iterator["Policy"]:
    """`model`, or the one inside peft's wrapper, as a policy. Only its weights stay changed."""
    modes = [(module, module.training) for module in model.modules()]
    flags = [(p, p.requires_grad, p.grad) for p in model.parameters()]
    try:
        model.eval().requires_grad_(False).zero_grad()  # dropout would part policy from reference
        with torch.enable_grad():
            yield Policy(getattr(model, "get_base_model", lambda: model)(), tokenizer, settings)
    finally:
        for module, training in modes:
            module.training = training
        for parameter, requires_grad, grad in flags:
            parameter.requires_grad_(requires_grad).grad = grad


class Policy:
    def __init__(self, model: Any, tokenizer: Any, settings: Settings) -> None:
        self.model, self._tokenizer, self._settings = model, tokenizer, settings
        trained = set(anatomy.find_blocks(model)[-1].requires_grad_(True).parameters())
        self.parameters = {name: p for name, p in model.named_parameters() if p in trained}
        self.weights = {name: p.data for name, p in self.parameters.items()}
        self.reference = {name: weight.clone() for name, weight in self.weights.items()}

        # A head may be padded beyond the tokenizer. Its spare ids are no part of the distribution.
        self._vocab = min(len(tokenizer), model.config.vocab_size)
        self._decoder = Decoder(model)
        twin = self._decoder.model
        self._frozen_blocks = list(anatomy.find_blocks(twin))[:-1]
        for block in self._frozen_blocks[-1:]:
            self._decoder.keep(block)
        self._head = twin.get_output_embeddings() if anatomy.has_plain_head(model) else None
        self._stop = Stop(tokenizer, _eos_ids(model, tokenizer), settings.stop == "sentence")
        self._is_content = functools.cache(lambda token: bool(self._stop.text([token]).strip()))

    def check(self, prompts: Sequence[str]) -> None:
        """Refuse now the prompts, or the model, that would fail or go wrong during the run."""
        encoded, new = self._encode(prompts), self._settings.max_new_tokens
        limit = getattr(self.model.config, "max_position_embeddings", None)
        for prompt, ids in zip(prompts, encoded, strict=True):
            if not ids or max(ids) >= self.model.config.vocab_size:
                raise ValueError(f"the tokenizer does not match the model, on {prompt[:60]!r}")
            if limit and len(ids) + new - 1 > limit:
                raise ValueError(
                    f"the prompt {prompt[:60]!r} has {len(ids)} tokens; with max_new_tokens={new} "
                    f"that passes the model's {limit} positions. Shorten one or the other"
                )
        longest = max(map(len, encoded)) + new
        anatomy.verify_decoding(self.model, self._decoder, self._vocab, longest)

    def _encode(self, prompts: Sequence[str]) -> list[list[int]]:
        return list(self._tokenizer(list(prompts), verbose=False).input_ids)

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
        encoded = self._encode(prompts)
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
        replay = _replay(samples, [len(encoded[i]) for i in rows])
        # Before the first update the two are one, and rounding must not be mistaken for a signal.
        reference_logprobs = samples.logprobs
        if not self._is_reference():
            with self.as_reference():
                reference_logprobs = self.logprobs(replay)
        return Rollouts(
            prompts=[prompts[i] for i in rows],
            completions=[self._stop.text(ids) for ids in samples.ids],
            completion_ids=samples.ids,
            content_ids=[list(filter(self._is_content, ids)) for ids in samples.ids],
            logprobs=samples.logprobs,
            reference_logprobs=reference_logprobs,
            replay=replay,
        )

    def logprobs(self, replay: Replay) -> Tensor:
        """[T], under the current weights."""
        return -self._loss(replay, torch.ones_like(replay.targets), "none")

    def weighted_loss(self, rollouts: Rollouts, weights: Tensor) -> Tensor:
        """The sum of [T] `weights` times cross-entropies. A sum, so that batches may be split."""
        return self._loss(rollouts.replay, weights, "sum")

    def _loss(self, replay: Replay, weights: Tensor, reduction: str) -> Tensor:
        head, vocab, temperature = self._head, self._vocab, self._settings.temperature
        skipped: dict[nn.Module, Any] = dict.fromkeys(
            self._frozen_blocks, lambda *_, **__: replay.hidden
        )
        if head is not None:
            skipped[head] = lambda states: states
        with replaced(skipped):
            out = self._decoder(replay.tokens, replay.layout, replay.sources)
        if head is None:  # not in place: a cap on the logits needs them for its own gradient
            return scaled_cross_entropy(
                out[:, :vocab],
                replay.targets,
                weights,
                reduction=reduction,
                temperature=temperature,
            )
        return linear_scaled_cross_entropy(
            out,
            head.weight[:vocab],
            replay.targets,
            weights,
            bias=None if head.bias is None else head.bias[:vocab],
            reduction=reduction,
            temperature=temperature,
        )


def _replay(samples: Samples, prompt_lengths: list[int]) -> Replay:
    first = samples.table.new_tensor(prompt_lengths) - 1
    lengths = first + first.new_tensor([len(ids) for ids in samples.ids])
    layout = Sequences(samples.table, lengths)
    columns = torch.arange(layout.grid.shape[1], device=first.device)
    return Replay(
        layout=layout,
        tokens=samples.tokens[layout.slots],
        hidden=None if samples.kept is None else samples.kept[layout.slots][None],
        sources=layout.grid[(columns >= first[:, None]) & (columns < lengths[:, None])],
        targets=first.new_tensor([token for ids in samples.ids for token in ids]),
    )
