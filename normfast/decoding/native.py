"""The native way: on a CPU, all of a model's blocks run in one native call."""

from collections.abc import Sequence

import torch
from torch import Tensor

from normfast.decoding.layouts import Span
from normfast.decoding.packed import KEPT, PackedBatch, PackedModel
from normfast.models.native import NativeModel
from normfast.models.structure import fixed_rotation_length
from normfast.ops import backend
from normfast.ops.blocks import Buffers, RunBlocks

_CHUNK = 288  # prompt tokens in one call. Their states stay in the cache between its stages.
_NARROW = 1024  # up to this width, what the packed way adds outweighs MKL's lead in fp32


class NativeBatch(PackedBatch):
    """The weights are looked up once for each batch, and are read where they lie."""

    def __init__(
        self, model: PackedModel, prompts: Sequence[Sequence[int]], samples: int, new_tokens: int
    ) -> None:
        super().__init__(model, prompts, samples, new_tokens)
        self._native, self._kernels = NativeModel(model.model), backend.select(model.device)
        like = torch.empty(0, dtype=model.model.dtype, device=model.device)
        for layer, block in zip(
            self._native.attention_layers, self._native.blocks.blocks, strict=True
        ):
            shape = block.attention.kv_heads, block.attention.dim
            self.cache.add_layer(layer, like, shape, shape)
        if model.kept_blocks:
            self.cache.add_layer(KEPT, like, (self._native.width,))
        # Where torch's product is the faster for many rows, prompts are read the packed way.
        weight = self._native.blocks.blocks[0].mlp.down[0].weight
        is_narrow = like.dtype == torch.float32 and self._native.width <= _NARROW
        self._reads_natively = is_narrow or not self._kernels.prefers_torch(
            weight, sum(map(len, prompts))
        )
        if self._reads_natively:
            self._chunk = _CHUNK
        self._rotation_limit = fixed_rotation_length(model.model)
        self._bound: tuple[RunBlocks, Tensor, int] | None = None

    def _blocks(self, longest: int) -> RunBlocks:
        """Bind the blocks to the KV cache and the rotations, and again once either has grown."""
        cache, bound = self.cache, self._bound
        if bound is None or bound[1] is not cache.tokens or bound[2] < longest:
            length = max(longest, int(min(cache.table.shape[1], self._rotation_limit)))
            layers = {
                layer: [x.flatten(1) for x in stored] for layer, stored in cache.layers.items()
            }
            (kept,) = layers.pop(KEPT, [None])
            stored = [x for keys_and_values in layers.values() for x in keys_and_values]
            buffers = Buffers(stored, self._native.rotations(length), kept, self._model.kept_blocks)
            run = self._kernels.bind_blocks(self._native.blocks, buffers)
            bound = self._bound = run, cache.tokens, length
        return bound[0]

    def _read(self, spans: list[Span], is_wanted: bool) -> Tensor | None:
        if not self._reads_natively:
            return super()._read(spans, is_wanted)
        cache = self.cache
        rows, starts, ends = cache.lengths.new_tensor(spans).T
        positions = torch.cat([torch.arange(start, end, device="cpu") for _, start, end in spans])
        tokens = cache.tokens[cache.table[rows.repeat_interleave(ends - starts), positions]]
        hidden = self._native.embed(tokens, positions)
        last = self._blocks(cache.longest)(hidden, cache.table[rows], ends, ends - starts)
        return self._native.logits(last) if is_wanted else None

    def _forward(self, tokens: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
        hidden = self._native.embed(tokens, lengths - 1)
        return self._native.logits(self._blocks(self.cache.longest)(hidden, table, lengths))
