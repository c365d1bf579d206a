"""A causal model with its tokenizer: its samples, and its loss on given completions."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from normfast.decoding.batch import Batch
from normfast.decoding.decoder import Decoder
from normfast.decoding.replay import PackedReplay, PaddedReplay, Replay, Rows
from normfast.models import adapters, structure, tokens
from normfast.models.shallow_copy import replaced
from normfast.models.ways import choose_way
from normfast.ops.cross_entropy import scaled_cross_entropy
from normfast.ops.linear_cross_entropy import Distribution, head_loss


@contextmanager
def frozen(model: Any) -> Iterator[Any]:
    """Yield the unwrapped model, with dropout off and no trainable parameter.

    Its modes, flags and gradients come back afterwards.
    """
    modes = [(module, module.training) for module in model.modules()]
    flags = [(p, p.requires_grad, p.grad) for p in model.parameters()]
    try:
        model.eval().requires_grad_(False).zero_grad()
        with torch.enable_grad():
            yield adapters.unwrapped(model)
    finally:
        for module, training in modes:
            module.training = training
        for parameter, requires_grad, grad in flags:
            parameter.requires_grad_(requires_grad).grad = grad


class LanguageModel:
    """Runs a causal model in whichever way is exact for it.

    Args:
        model: a transformers model, with no wrapper.
        temperature: divides the logits in the loss.
        top_k, top_p: truncate them, where a loss asks for that.
        sharded_from: the whole model, if `model` is a copy of it that FSDP has sharded.
        recompute: the backward pass runs each block again, and only the block's input is kept.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        temperature: float = 1.0,
        *,
        top_k: int = 0,
        top_p: float = 1.0,
        sharded_from: Any = None,
        recompute: bool = False,
    ) -> None:
        whole = model if sharded_from is None else sharded_from
        structure.require_causal(whole)
        self.model, self.tokenizer, self.temperature = model, tokenizer, temperature
        self.top_k, self.top_p = top_k, top_p
        self.vocab = tokens.vocab_size(model, tokenizer)
        self.positions = structure.context_length(model)
        self._recompute, self._head_form = recompute, structure.head_form(whole)
        # A rotary embedding that follows the length makes the way depend on the batch.
        self._rotation_limit = limit = structure.fixed_rotation_length(model)
        self.decoders = [
            Decoder(model, choose_way(whole, longest), sharded_from is not None)
            for longest in ([0] if limit == math.inf else [0, int(limit) + 1])
        ]

    def decoder(self, longest: int) -> Decoder:
        """Return the decoder for rows of up to `longest` tokens, with their prompts."""
        return self.decoders[longest > self._rotation_limit]

    def start(self, prompts: Rows, samples: int, new_tokens: int) -> Batch:
        """Return a batch to decode, with `samples` rows for each prompt."""
        return self.decoder(max(map(len, prompts)) + new_tokens).start(prompts, samples, new_tokens)

    def encode(self, texts: Sequence[str], add_special_tokens: bool = True) -> list[list[int]]:
        return tokens.encode(self.model, self.tokenizer, texts, add_special_tokens)

    def encode_prompts(self, prompts: Sequence[str]) -> list[list[int]]:
        return tokens.encode_prompts(self.model, self.tokenizer, prompts)

    def replay(
        self, prompts: Rows, completions: Rows, kept: tuple[Tensor, Tensor] | None = None
    ) -> Replay:
        """Prepare to score each of `completions` after its prompt. `kept` is `PackedReplay`'s."""
        decoder = self.decoder(
            max(len(x) + len(y) for x, y in zip(prompts, completions, strict=True))
        )
        if decoder.packed is None:
            return PaddedReplay(decoder, prompts, completions)
        return PackedReplay(decoder.packed, prompts, completions, kept)

    def logprobs(self, replay: Replay, truncated: bool = False) -> Tensor:
        """Return the [T] log-probabilities of the replay's targets, under the current weights."""
        return -self.loss(replay, torch.ones_like(replay.targets), "none", truncated)

    def loss(
        self, replay: Replay, weights: Tensor, reduction: str, truncated: bool = False
    ) -> Tensor:
        """Return the targets' cross-entropies times their [T] `weights`, reduced.

        If `truncated`, the distribution is what `top_k` and `top_p` leave, with each target in it.
        """
        form, vocab, targets = self._head_form, self.vocab, replay.targets
        head = None if form is None else replay.model.get_output_embeddings()
        again = partial(checkpoint, replay.bind, use_reentrant=False, preserve_rng_state=False)
        recomputes = self._recompute and torch.is_grad_enabled()
        blocks = structure.find_blocks(replay.model) if recomputes else ()
        with replaced({block: partial(again, block.forward) for block in blocks}):
            out = replay.run(head)
        scale, softcap = form or (1.0, 0.0)  # a scale is the inverse of a temperature
        truncation = (self.top_k, self.top_p) if truncated else (0, 1.0)
        distribution = Distribution(softcap / scale, self.temperature / scale, *truncation)
        if head is not None:
            bias = None if head.bias is None else head.bias[:vocab]
            inputs = out, head.weight[:vocab], bias, targets, weights, distribution
            return head_loss(*inputs, reduction=reduction)[0]
        logits = out[:, :vocab]
        if (dropped := distribution.dropped(logits, targets)) is not None:
            logits = logits.masked_fill(dropped, -torch.inf)
        # Not in place, since what follows the head may need the logits for its own gradient.
        return scaled_cross_entropy(
            logits, targets, weights, reduction=reduction, temperature=self.temperature
        )
