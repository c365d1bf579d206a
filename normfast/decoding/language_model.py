"""A causal model's loss on chosen predictions, through the fused head where it can be."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from normfast.decoding.decoder import Decoder, in_layout
from normfast.models import adapters, tokens
from normfast.models import structure as anatomy
from normfast.models.shallow_copy import replaced
from normfast.ops.cross_entropy import scaled_cross_entropy
from normfast.ops.linear_cross_entropy import linear_scaled_cross_entropy
from normfast.train.rollouts import Replay


@contextmanager
def frozen(model: Any) -> Iterator[Any]:
    """`model`, or the one inside peft's wrapper, with no dropout and no weight that learns.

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
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        temperature: float = 1.0,
        shared_blocks: int = 0,
        recompute: bool = False,
    ) -> None:
        """A replay's `hidden` states are the output of the lowest `shared_blocks`.

        With `recompute`, the backward pass runs each block again, and only its input is kept.
        """
        anatomy.find_blocks(model)
        self.model, self.tokenizer, self._temperature = model, tokenizer, temperature
        self.positions: int | None = getattr(model.config, "max_position_embeddings", None)
        self._vocab = tokens.vocab_size(model, tokenizer)
        self._decoder = Decoder(model)
        twin = self._decoder.model
        blocks = list(anatomy.find_blocks(twin))
        self._lower_blocks = blocks[:shared_blocks]
        self._recomputed = blocks[shared_blocks:] if recompute else []
        self._head = twin.get_output_embeddings() if anatomy.has_plain_head(model) else None

    def encode(self, texts: Sequence[str], add_special_tokens: bool = True) -> list[list[int]]:
        return tokens.encode(self.model, self.tokenizer, texts, add_special_tokens)

    def encode_prompts(self, prompts: Sequence[str]) -> list[list[int]]:
        return tokens.encode_prompts(self.model, self.tokenizer, prompts)

    def verify(self, length: int) -> None:
        """Refuse a model that normfast would run wrongly on sequences of this length."""
        anatomy.verify_decoding(self.model, self._decoder, self._vocab, length)

    def logprobs(self, replay: Replay) -> Tensor:
        """[T], under the current weights."""
        return -self.loss(replay, torch.ones_like(replay.targets), "none")

    def loss(self, replay: Replay, weights: Tensor, reduction: str) -> Tensor:
        """Of [T] `weights` times the cross-entropies."""
        head, vocab = self._head, self._vocab
        skipped: dict[nn.Module, Any] = {} if head is None else {head: lambda states: states}
        if (hidden := replay.hidden) is not None:
            skipped |= dict.fromkeys(self._lower_blocks, lambda *_, **__: hidden)
        for block in self._recomputed if torch.is_grad_enabled() else ():
            again = partial(in_layout, replay.layout, block.forward)
            skipped[block] = partial(
                checkpoint, again, use_reentrant=False, preserve_rng_state=False
            )
        with replaced(skipped):
            out = self._decoder(replay.tokens, replay.layout, replay.sources)
        options: dict[str, Any] = {"reduction": reduction, "temperature": self._temperature}
        if head is None:  # not in place: a cap on the logits needs them for its own gradient
            return scaled_cross_entropy(out[:, :vocab], replay.targets, weights, **options)
        bias = None if head.bias is None else head.bias[:vocab]
        return linear_scaled_cross_entropy(
            out, head.weight[:vocab], replay.targets, weights, bias=bias, **options
        )
