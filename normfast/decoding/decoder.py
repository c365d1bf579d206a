"""A model that is ready to decode, in the way that was chosen for it."""

from collections.abc import Sequence
from typing import Any

import torch

from normfast.decoding.batch import Batch
from normfast.decoding.general import GeneralBatch
from normfast.decoding.native import NativeBatch
from normfast.decoding.packed import PackedBatch, PackedModel
from normfast.models.shallow_copy import shallow_copy
from normfast.models.ways import Way


class Decoder:
    """Starts batches of a model.

    Args:
        way: what `choose_way` said of the model, or of the one that it is a sharded copy of.
        sharded: processes share its weights, so each must make the same number of forward passes.

    Attributes:
        model: what is called. It is a shallow copy, unless the model is modified.
        packed: how that copy is called, or None in the general way.
    """

    def __init__(self, model: Any, way: Way, sharded: bool = False) -> None:
        self.way, self.sharded = way, sharded
        self.device: torch.device = model.device
        self.packed = None if way.name == "general" else PackedModel(model, sharded)
        if self.packed is not None:
            self.model = self.packed.model
        else:
            self.model = model if way.modified else shallow_copy(model)

    def start(self, prompts: Sequence[Sequence[int]], samples: int, new_tokens: int) -> Batch:
        """Return a batch of `samples` rows for each prompt. No row's logits depend on another."""
        if self.packed is not None:
            kind = NativeBatch if self.way.name == "native" and not self.sharded else PackedBatch
            return kind(self.packed, prompts, samples, new_tokens)
        return GeneralBatch.from_prompts(self.model, prompts, samples, new_tokens, self.way.may_pad)
