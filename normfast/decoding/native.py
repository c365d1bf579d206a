"""The native way: on a CPU, all of a model's blocks run in one native call."""

import torch
from torch import Tensor

from normfast.decoding.cache import Cache, Span
from normfast.decoding.packed import KEPT, PackedModel
from normfast.decoding.packed_batch import PackedBatch, Prefill, token_count
from normfast.models.native import NativeModel
from normfast.models.structure import fixed_rotation_length
from normfast.ops import backend
from normfast.ops.blocks import Buffers, RunBlocks

_CHUNK = 288  # prompt tokens in one call. Their states stay in the cache between its stages.
_NARROW = 1024  # up to this width, what the packed way adds outweighs MKL's lead in fp32


class NativeBatch(PackedBatch):
    """The weights are looked up once for each batch, and are read where they lie."""

    def __init__(self, model: PackedModel, cache: Cache, prefill: Prefill | None = None) -> None:
        super().__init__(model, cache, prefill)
        self._native, self._kernels = NativeModel(model.model), backend.select(model.device)
        like = torch.empty(0, dtype=model.model.dtype, device=model.device)
        for layer, block in zip(
            self._native.attention_layers, self._native.blocks.blocks, strict=True
        ):
            shape = block.attention.kv_heads, block.attention.dim
            self.cache.add_layer(layer, like, shape, shape)
        if model.kept_blocks:
            self.cache.add_layer(KEPT, like, (self._native.width,))
        self._is_narrow = like.dtype == torch.float32 and self._native.width <= _NARROW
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

    def _reads_natively(self, tokens: int) -> bool:
        """Where torch's product is the faster for that many tokens, they go the packed way."""
        weight = self._native.blocks.blocks[0].mlp.down[0].weight
        return self._is_narrow or not self._kernels.prefers_torch(weight, tokens)

    def _chunk_size(self, tokens: int) -> int | None:
        return _CHUNK if self._reads_natively(tokens) else super()._chunk_size(tokens)

    def _read(
        self, spans: list[Span], embeddings: Tensor | None = None, *, wanted: str | None
    ) -> Tensor | None:
        if not self._reads_natively(token_count(spans)):
            return super()._read(spans, embeddings, wanted=wanted)
        cache = self.cache
        rows, starts, ends = cache.lengths.new_tensor(spans).T
        positions = torch.cat([torch.arange(start, end, device="cpu") for _, start, end in spans])
        tokens = cache.tokens[cache.table[rows.repeat_interleave(ends - starts), positions]]
        hidden = self._native.embed(self._inputs(tokens, embeddings), positions)
        run = self._blocks(cache.longest)
        states = run(hidden, cache.table[rows], ends, ends - starts, every_token=wanted == "all")
        return self._native.logits(states) if wanted else None

    def _forward(
        self,
        tokens: Tensor,
        table: Tensor,
        lengths: Tensor,
        positions: Tensor | None = None,
        slots: Tensor | None = None,
    ) -> Tensor:
        hidden = self._native.embed(tokens, lengths - 1 if positions is None else positions)
        run = self._blocks(self.cache.longest)
        return self._native.logits(
            run(hidden, table, lengths, positions=positions, new_slots=slots)
        )
