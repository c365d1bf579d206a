"""A model that is ready to decode, in the way that was chosen for it."""

from collections.abc import Sequence
from typing import Any

import torch

from normfast.decoding.batch import Batch
from normfast.decoding.cache import Cache, PagedCache
from normfast.decoding.general import GeneralBatch
from normfast.decoding.native import NativeBatch
from normfast.decoding.packed import PackedModel
from normfast.decoding.packed_batch import PackedBatch, Prefill
from normfast.models.shallow_copy import shallow_copy
from normfast.models.ways import Way


class Decoder:
    """Starts batches of a model.

    Args:
        way: what `choose_way` said of the model, or of the one that it is a sharded copy of.
        sharded: processes share its weights, so each must make the same number of forward passes.

    Attributes:
        model: what is called. It is a shallow copy, unless the model is modified or wrapped.
        packed: how that copy is called, or None in the general way.
        static: whether its batches keep their finished rows.
    """

    def __init__(self, model: Any, way: Way, sharded: bool = False) -> None:
        self.way, self.sharded = way, sharded
        self.device: torch.device = model.device
        self.static = self.device.type != "cpu"
        self.packed = None if way.name == "general" else PackedModel(model, sharded)
        if self.packed is not None:
            self.model = self.packed.model
        else:
            self.model = model if way.modified or "forward" in vars(model) else shallow_copy(model)

    def start(self, prompts: Sequence[Sequence[int]], samples: int, new_tokens: int) -> Batch:
        """Return a batch of `samples` rows for each prompt. No row's logits depend on another."""
        if self.packed is not None:
            return self.start_on(self.paged_cache(prompts, samples, new_tokens))
        return GeneralBatch.from_prompts(self.model, prompts, samples, new_tokens, self.way.may_pad)

    def paged_cache(
        self, prompts: Sequence[Sequence[int]], samples: int, new_tokens: int
    ) -> PagedCache:
        return PagedCache(prompts, samples, new_tokens, self.device, static=self.static)

    def start_on(self, cache: Cache, prefill: Prefill | None = None) -> PackedBatch:
        """Return a batch of the rows of `cache`. The way must be packed or native."""
        assert self.packed is not None
        kind = NativeBatch if self.way.name == "native" and not self.sharded else PackedBatch
        return kind(self.packed, cache, prefill)
