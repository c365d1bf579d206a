"""What `return_dict_in_generate` gives, in transformers' own classes."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache
from transformers import generation as hf

from normfast.decoding.batch import Batch
from normfast.decoding.cache import Cache
from normfast.decoding.seq2seq import Seq2SeqBatch

_OUTPUTS = {  # by whether there are beams, and an encoder
    (False, False): hf.GenerateDecoderOnlyOutput,
    (False, True): hf.GenerateEncoderDecoderOutput,
    (True, False): hf.GenerateBeamDecoderOnlyOutput,
    (True, True): hf.GenerateBeamEncoderDecoderOutput,
}


def _padded(cache: Cache, mask: Tensor, into: DynamicCache) -> DynamicCache:
    """Lay each row's states out where the [R, L] `mask` is true."""
    slots = cache.table.gather(1, (mask.cumsum(1) - 1).clamp(min=0))
    for index, stored in enumerate(cache.layers.values()):
        into.update(*(states[slots].transpose(1, 2) for states in stored), index)
    return into


def _export(model: Any, batch: Batch, mask: Tensor) -> Any:
    """The cache that transformers would have ended with. `mask` is the prompts' or sources'."""
    lengths = batch.cache.lengths
    if isinstance(batch, Seq2SeqBatch):
        own = _padded(batch.cache, mask.new_ones(len(mask), int(lengths[0])), DynamicCache())
        return EncoderDecoderCache(own, _padded(batch.sources, mask, DynamicCache()))
    new = mask.new_ones(len(mask), int(lengths[0] - mask[0].sum()))
    return _padded(batch.cache, torch.cat([mask, new], 1), DynamicCache(config=model.config))


def detailed(model: Any, batch: Batch, mask: Tensor, **fields: Any) -> Any:
    output = _OUTPUTS["beam_indices" in fields, isinstance(batch, Seq2SeqBatch)]
    name = "cache" if "cache" in output.__dataclass_fields__ else "past_key_values"
    return output(**fields, **{name: _export(model, batch, mask)})
