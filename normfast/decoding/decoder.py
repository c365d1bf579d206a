"""A model that is ready to decode, in the way that was chosen for it."""

from collections.abc import Sequence
from typing import Any

import torch

from normfast.decoding.batch import Batch
from normfast.decoding.cache import Cache, PagedCache
from normfast.decoding.general import GeneralBatch
from normfast.decoding.graph import graph_mode
from normfast.decoding.native import NativeBatch
from normfast.decoding.packed import PackedModel
from normfast.decoding.packed_batch import PackedBatch, Prefill
from normfast.decoding.step_graphs import StepGraphs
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
        static: whether its caches must make no host sync, and so free no page.
        graphs: the CUDA graphs that its batches share, if it keeps any.
    """

    def __init__(self, model: Any, way: Way, sharded: bool = False) -> None:
        self.way, self.sharded = way, sharded
        self.device: torch.device = model.device
        self.static = self.device.type != "cpu"
        self.packed = None if way.name == "general" else PackedModel(model, sharded)
        self.graphs: StepGraphs | None = None
        if self.packed is not None:
            self.model = self.packed.model
        else:
            self.model = model if way.modified or "forward" in vars(model) else shallow_copy(model)

    def keep_graphs(self, is_frozen: bool = False) -> bool:
        """Keep CUDA graphs from one batch to the next, if the user has asked for that.

        Returns whether it keeps them. The weights must then stay at their addresses, and if
        `is_frozen`, keep their values too.
        """
        if self.packed and self.packed.uses_graphs and graph_mode(self.device) == "keep":
            self.graphs = StepGraphs(self.packed, self.way.name == "native", True, is_frozen)
        return self.graphs is not None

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
        is_native, graphs = self.way.name == "native" and not self.sharded, self.graphs
        mode = graph_mode(self.device) if self.packed.uses_graphs else None
        if mode is None or (mode == "off" and not is_native):
            kind = NativeBatch if is_native and not self.static else PackedBatch
            return kind(self.packed, cache, prefill)
        if not (mode == "keep" and graphs and isinstance(cache, PagedCache) and graphs.lend(cache)):
            graphs = StepGraphs(self.packed, is_native)
        return PackedBatch(self.packed, cache, prefill, graphs)
