"""The packed way for an encoder-decoder, whose sources are stored once and never reordered."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from normfast.decoding.cache import Cache, PagedCache
from normfast.decoding.layouts import Step, by_token
from normfast.decoding.packed import PackedModel
from normfast.decoding.packed_batch import PackedBatch
from normfast.ops import backend
from normfast.ops.reference import Scoring


def cache_argument(model: Any) -> str:
    """Return the keyword by which this version of transformers passes a cache."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def _as_dynamic_cache(cache: Cache, mask: Tensor) -> DynamicCache:
    """Copy each row's keys and values to the places where the [R, L] `mask` is true."""
    slots, result = cache.table.gather(1, (mask.cumsum(1) - 1).clamp(min=0)), DynamicCache()
    for index, stored in enumerate(cache.layers.values()):
        result.update(*(states[slots].transpose(1, 2) for states in stored), index)
    return result


class _LengthOnlyCache(DynamicCache):  # type: ignore[misc]
    """Stores nothing. These models take no positions, and read theirs off their cache's length."""

    length = 0

    def get_seq_length(self, *_: object, **__: object) -> int:
        return self.length

    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> tuple[Tensor, ...]:
        return tuple(x.expand(-1, -1, self.length + 1, -1) for x in (keys, values))


class _StepWithSources(Step):
    """A step whose cross-attention reads these `rows` of the `sources`."""

    def __init__(
        self, cache: Cache, table: Tensor, lengths: Tensor, sources: Cache, rows: Tensor
    ) -> None:
        super().__init__(cache, table, lengths)
        self._sources, self._seen = sources, (sources.table[rows], sources.lengths[rows])

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        if layer.is_causal:
            return super().attend(layer, q, k[:, :, -1:], v[:, :, -1:], scoring)
        sources = self._sources
        if layer not in sources.layers:
            slots = torch.arange(k.shape[2], device=q.device)
            sources.write(layer, slots, by_token(k), by_token(v))
        (k, v), kernels = sources.layers[layer], backend.select(q.device)
        return kernels.attention(q[:, :, 0], k, v, *self._seen, Scoring(scoring.scale))[:, None]


class Seq2SeqBatch(PackedBatch):
    """Takes the decoder's [B, T] opening tokens, [B, S, H] encoder states and their [B, S] mask."""

    def __init__(
        self,
        model: PackedModel,
        starts: Tensor,
        states: Tensor,
        mask: Tensor,
        samples: int,
        new_tokens: int,
    ) -> None:
        device, sources = model.device, [[0] * n for n in mask.sum(1).tolist()]
        paged = partial(PagedCache, device=device, share=False)  # each row has its own source
        super().__init__(
            model, paged(starts.tolist(), samples, new_tokens, static=device.type != "cpu")
        )
        self._sources, self._samples = paged(sources, samples, 0), samples
        self._clock = _LengthOnlyCache()
        self._shared_inputs = {
            "encoder_outputs": BaseModelOutput(states[mask][None]),
            cache_argument(model.model): EncoderDecoderCache(self._clock, DynamicCache()),
        }

    def prefill(self) -> Tensor:
        """Read the opening tokens one at a time, in each prompt's first row."""
        cache, firsts = self.cache, self.rows[:: self._samples]
        self._require_positions(cache.longest, lambda: cache.longest)
        for length in range(1, cache.longest + 1):
            logits = self._decode(
                cache.table[firsts, :length], torch.full_like(firsts, length), firsts
            )
        return logits.repeat_interleave(self._samples, 0)

    def _forward(
        self,
        tokens: Tensor,
        table: Tensor,
        lengths: Tensor,
        positions: Tensor | None = None,
        slots: Tensor | None = None,
    ) -> Tensor:
        return self._decode(table, lengths, self.rows)

    def _decode(self, table: Tensor, lengths: Tensor, rows: Tensor) -> Tensor:
        layout = _StepWithSources(self.cache, table, lengths, self._sources, rows)
        tokens = self.cache.tokens[layout.slots, None]
        logits = self._model.logits(layout, decoder_input_ids=tokens, **self._shared_inputs)
        self._clock.length += 1
        return logits

    def export_cache(self, mask: Tensor) -> Any:
        """Return the cache that transformers would have. `mask` is the sources', for each row."""
        written = mask.new_ones(len(mask), self.cache.longest)
        return EncoderDecoderCache(
            _as_dynamic_cache(self.cache, written),
            _as_dynamic_cache(self._sources, mask),
        )
