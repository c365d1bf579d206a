"""The native way: on a CPU, a decoding step of each block is one native call."""

from functools import cached_property
from typing import Any

from torch import Tensor

from normfast.decoding.layouts import Step
from normfast.decoding.packed import KEPT, PackedBatch
from normfast.models.families import family_of
from normfast.ops import backend


class NativeBatch(PackedBatch):
    """Prompts are read the packed way. The weights are looked up once for each batch."""

    @cached_property
    def _weights(self) -> Any:
        model = self._model.model
        native_weights = family_of(model).native
        return native_weights and native_weights(model)

    def _forward(self, table: Tensor, lengths: Tensor) -> Tensor:
        if not self._weights:  # the way was chosen for the whole model, and this copy is sharded
            return super()._forward(table, lengths)
        cache, model, kernels = self.cache, self._model.model, backend.select(table.device)
        body, step = model.transformer, Step(cache, table, lengths)
        hidden = body.wte(cache.tokens[step.slots]) + body.wpe(step.positions[:, 0])
        for done, (block, weights) in enumerate(zip(body.h, self._weights, strict=True), 1):
            keys, values = cache.layers[block.attn]
            hidden = kernels.gpt2_block(hidden, weights, keys, values, table, lengths)
            if done == self._model.kept_blocks:
                cache.write(KEPT, step.slots, hidden)
        logits: Tensor = model.lm_head(body.ln_f(hidden))
        return logits
