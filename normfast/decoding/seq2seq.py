"""A batch for an encoder-decoder, whose sources are stored once, unpadded, and never reordered."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from normfast.decoding.attention import Step, by_token
from normfast.decoding.batch import Batch, Move
from normfast.decoding.cache import Cache
from normfast.decoding.decoder import Decoder
from normfast.ops import backend
from normfast.ops.reference import Scoring


def cache_argument(model: Any) -> str:
    """What this version of transformers calls a cache."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


class _Clock(DynamicCache):  # type: ignore[misc]
    """Stores nothing. These models take no positions, and read theirs off their cache's length."""

    length = 0

    def get_seq_length(self, *_: object, **__: object) -> int:
        return self.length

    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> tuple[Tensor, ...]:
        return tuple(x.expand(-1, -1, self.length + 1, -1) for x in (keys, values))


class _SourcedStep(Step):
    def __init__(self, cache: Cache, sources: Cache, rows: Tensor) -> None:
        super().__init__(cache, rows)
        self._sources, self._seen = sources, (sources.table[rows], sources.lengths[rows])

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        if layer.is_causal:
            return super().attend(layer, q, k[:, :, -1:], v[:, :, -1:], scoring)
        sources = self._sources
        if layer not in sources.layers:
            slots = torch.arange(sources.used, device=q.device)
            sources.write(layer, slots, by_token(k), by_token(v))
        (k, v), kernels = sources.layers[layer], backend.select(q.device)
        return kernels.attention(q[:, :, 0], k, v, *self._seen, Scoring(scoring.scale))[:, None]


class Seq2SeqBatch(Batch):
    def __init__(
        self,
        decoder: Decoder,
        starts: Tensor,
        states: Tensor,
        mask: Tensor,
        samples: int,
        new_tokens: int,
        *,
        positions: int | None = None,
    ) -> None:
        """[B, T] opening tokens of the decoder, [B, S, H] encoder states, and their [B, S] mask."""
        steps = starts.shape[1] + new_tokens
        super().__init__(decoder, [[]] * len(starts), samples, steps, positions=positions)
        self.sources = Cache([[0] * n for n in mask.sum(1).tolist()], samples, 0, decoder.device)
        self._starts, self._clock = starts.repeat_interleave(samples, 0), _Clock()
        self._inputs = {
            "encoder_outputs": BaseModelOutput(states[mask][None]),
            cache_argument(decoder.model): EncoderDecoderCache(self._clock, DynamicCache()),
        }

    def prefill(self) -> Tensor:
        """Feed the opening tokens to each prompt's first row, which its other rows then follow."""
        rows = torch.arange(len(self._starts), device=self._starts.device)
        firsts = rows[:: self._samples]
        for tokens in self._starts[firsts].T:
            logits = self.decode_one_token(Move(firsts, tokens))
        first = rows - rows % self._samples
        self.cache.table, self.cache.lengths = self.cache.table[first], self.cache.lengths[first]
        return logits.repeat_interleave(self._samples, 0)

    def _forward(self, move: Move) -> Tensor:
        """Never a graph: the positions come from the host's clock."""
        layout = _SourcedStep(self.cache, self.sources, move.rows)
        logits = self._decoder.logits(
            layout, decoder_input_ids=move.tokens[:, None], **self._inputs
        )
        self._clock.length += 1
        return logits
