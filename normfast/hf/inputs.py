"""The inputs that transformers has prepared for a causal model, as the packed way reads them."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.generation.utils import ALL_CACHE_NAMES

from normfast.decoding.cache import Cache
from normfast.decoding.decoder import Decoder
from normfast.decoding.packed_batch import PackedBatch, Prefill, RightPadding
from normfast.decoding.prefixes import PrefixCache
from normfast.decoding.row_cache import RowCache
from normfast.hf import caches
from normfast.models import internals
from normfast.models.attention_layers import mask_windows
from normfast.models.families import family_of

_CACHE_NAMES = (*ALL_CACHE_NAMES, "past_key_values", "cache_params")  # `generate` renames these


def find_cache(inputs: Mapping[str, Any]) -> Any:
    return next((inputs[x] for x in _CACHE_NAMES if inputs.get(x) is not None), None)


def leave_a_token_to_read(model: Any, config: Any, ids: Tensor, inputs: Mapping[str, Any]) -> None:
    """Shorten a passed cache that holds the whole prompt, whose last logits are still needed.

    transformers would read all of the prompt again, after the copy that is in the cache.
    """
    cache = inputs.get("cache", inputs.get("past_key_values"))
    is_tuned = getattr(model.prepare_inputs_for_generation, "__self__", None) is not model
    # An assistant's cache is managed by the model that it drafts for, and prompt tuning's has
    # virtual tokens.
    if not isinstance(cache, transformers.Cache) or config.is_assistant or is_tuned:
        return
    seq2seq = model.config.is_encoder_decoder
    mask = inputs.get("decoder_attention_mask" if seq2seq else "attention_mask")
    width = internals.dropped_mask_length(config) if mask is None else mask.shape[-1]
    if not seq2seq and (embeddings := inputs.get("inputs_embeds")) is not None:
        width = embeddings.shape[1]
    elif width != ids.shape[1]:  # the ids are only those that follow the cache
        return
    if (past := int(cache.get_seq_length())) > width:
        raise ValueError(
            f"the cache holds {past} tokens, and the prompt has only {width}. Pass the whole text "
            "so far, or crop the cache, or give an attention_mask that covers the cache too"
        )
    if past and past == width:
        caches.forget_last_token(cache)


def _unpadded(ids: Tensor, mask: Tensor) -> list[list[int]]:
    return [row[seen].tolist() for row, seen in zip(ids.cpu(), mask, strict=True)]


class CausalInputs:
    """R rows of T columns. A cache may hold the first ones, and then their ids may be missing.

    Args:
        ids, inputs: what transformers gives its loop, with a copy of a prompt for each sample.
        is_passed: the cache is the caller's.

    Attributes:
        reasons: why they cannot be packed. If there is one, nothing else may be used.
        mask: [R, T], on the CPU.
    """

    def __init__(
        self, model: Any, config: Any, ids: Tensor, inputs: Mapping[str, Any], is_passed: bool
    ) -> None:
        self._config, self._ids, self.cache = config, ids, find_cache(inputs)
        self._embeddings: Tensor | None = inputs.get("inputs_embeds")
        self._positions: Tensor | None = inputs.get("position_ids")
        self._shape = (ids if self._embeddings is None else self._embeddings).shape[:2]
        self.new_tokens: int = config.max_length - ids.shape[1]
        if (mask := inputs.get("attention_mask")) is None:
            width = internals.dropped_mask_length(config) or self._shape[1]
            mask = torch.ones(self._shape[0], width, device="cpu")
        self.mask: Tensor = mask.bool().cpu()
        self.reasons = list(
            caches.unpackable_cache_reasons(model, self.cache, len(ids)) if is_passed else ()
        )
        self._past: int = self.cache.get_seq_length() if is_passed and not self.reasons else 0
        if is_passed and not config.use_cache:
            self.reasons.append("a cache was passed with use_cache=False")
        self.reasons = self.reasons or list(self._reasons(model))

    @property
    def longest(self) -> int:
        """The most columns that the model may read."""
        return self.mask.shape[-1] + self.new_tokens - 1

    @property
    def is_plain(self) -> bool:
        """Whether the prompts are ids, with no padding on the right."""
        return self._embeddings is None and bool(self.mask[:, -1].all())

    def _reasons(self, model: Any) -> Iterator[str]:
        mask, past, (rows, given) = self.mask, self._past, self._shape
        windows = mask_windows(model) if family_of(model).packed else []
        widths = {given} if self._embeddings is not None else {given, past + given}
        if not rows * given:
            yield "input_ids is empty"
        elif mask.dim() != 2 or len(mask) != rows or mask.shape[1] not in widths:
            yield "attention_mask does not fit the prompts"
        elif not mask[:, past:].any(1).all():
            yield "a row has no token that is neither masked nor in the cache"
        elif (mask.long().diff() < 0).any() and self.longest > min(windows, default=math.inf):
            yield "attention_mask is not left padding, and a sliding window would count its gaps"
        elif caches.forgets_sooner(self.cache, windows, self.longest):
            yield "its cache has a shorter sliding window than its attention"
        elif self._embeddings is not None and self._embeddings.dtype != model.dtype:
            yield "inputs_embeds are not in the model's dtype"
        elif not self._has_usual_positions():
            yield "position_ids do not count each row's tokens from 0"

    def _has_usual_positions(self) -> bool:
        mask, unread = self.mask[:, self._past :], self.mask.shape[1] - self._past
        if (given := self._positions) is None:
            return self.is_plain
        if given.dim() != 2 or given.shape[1] < unread:
            return False
        given, counted = given[:, -unread:].cpu(), self.mask.cumsum(1)[:, -unread:] - 1
        is_last_within = (given[:, -1] >= 0) & (given[:, -1] <= counted[:, -1])
        return bool(((given == counted) | ~mask).all() and is_last_within.all())

    def known_tokens(self) -> list[list[int]]:
        """Return each row's ids without padding, as far as the call has them."""
        return _unpadded(self._ids, self.mask[:, self.mask.shape[1] - self._ids.shape[1] :])

    def _tokens(self, copies: int) -> Tensor:
        """Return [R, T] ids, with 0 for those of the cache that are missing, or indices of the
        embeddings, with the same ones for a prompt's copies.
        """
        rows, width = self.mask.shape
        if self._embeddings is None:
            return torch.nn.functional.pad(self._ids.cpu(), (width - self._ids.shape[1], 0))
        firsts = torch.arange(rows, device="cpu") // copies * copies
        return firsts[:, None] * width + torch.arange(width, device="cpu")

    def _right_padding(self, tokens: Tensor, device: torch.device) -> RightPadding | None:
        if self._positions is None or self.mask[:, -1].all():
            return None
        rows = self.mask[:, -1].logical_not().nonzero()[:, 0]
        positions = self._positions[:, -1].cpu().expand(len(tokens))
        return RightPadding(*(x.to(device) for x in (rows, tokens[rows, -1], positions[rows])))

    def start(self, decoder: Decoder, is_kept: bool, prefixes: PrefixCache | None) -> PackedBatch:
        """Return their batch. If the cache `is_kept`, `hand_back` can fill it afterwards."""
        config, device = self._config, decoder.device
        copies = max(config.num_beams, config.num_return_sequences)
        tokens = self._tokens(copies)
        cache: Cache
        if is_kept and self.cache is not None:
            cache = RowCache(
                *(_unpadded(tokens, self.mask), self.mask, self.new_tokens, device),
                past=self._past,
                history=caches.history(self.cache) if self._past else (),
                static=decoder.static,
            )
        else:
            prompts = _unpadded(tokens[::copies], self.mask[::copies])
            cache = decoder.paged_cache(prompts, copies, self.new_tokens)
        embeddings = self._embeddings
        prefill = Prefill(
            chunk=config.prefill_chunk_size,
            embeddings=None if embeddings is None else embeddings.flatten(0, 1).to(device),
            right_padding=self._right_padding(tokens, device),
            prefixes=prefixes if self.is_plain and not self._past else None,
        )
        return decoder.start_on(cache, prefill)

    def hand_back(self, batch: PackedBatch) -> Any:
        """Return the call's cache, filled as transformers would have left it."""
        if isinstance(batch.cache, RowCache):
            caches.hand_back(self.cache, batch.cache.views())
        return self.cache
