"""The packed way: a model's own modules, on normfast's attention, KV cache and matrix products."""

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, DynamicCache

from normfast.decoding.batch import Batch
from normfast.decoding.cache import Cache
from normfast.decoding.graph import Graphed
from normfast.decoding.layouts import Extend, Layout, Span, Step
from normfast.models.families import family_of
from normfast.models.shallow_copy import shallow_copy
from normfast.models.structure import find_blocks, position_table_size
from normfast.ops import backend
from normfast.ops.reference import Scoring

KEPT = "kept"  # the layer of the cache that holds the states of `PackedModel.keep_output`
# Prompt tokens in one forward pass. More would be no faster, and would take more memory.
_CPU_CHUNK, _GPU_CHUNK = 1024, 8192
_layout: ContextVar[Layout] = ContextVar("normfast_layout")


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    **_: object,  # `choose_way` has checked that no other argument has an effect
) -> tuple[Tensor, None]:
    bias = None if position_bias is None else position_bias[0, :, -1]
    scoring = Scoring(scaling or query.shape[-1] ** -0.5, sliding_window, softcap, bias)
    return _layout.get().attend(module, query, key, value, scoring), None


AttentionInterface.register("normfast", _attention)


def in_layout(layout: Layout, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a `PackedModel`'s copy, or a part of it, on tokens that have this layout."""
    reset = _layout.set(layout)
    try:
        return forward(*args, **kwargs)
    finally:
        _layout.reset(reset)


def _keeping_output(forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    states, layout = forward(*args, **kwargs), _layout.get()
    if layout.cache is not None:
        layout.cache.write(KEPT, layout.slots, states.flatten(0, 1))
    return states


class PackedModel:
    """A shallow copy of a model, which is called on unpadded tokens and their layout.

    If the model is `sharded` among processes, each must make the same number of forward passes.
    """

    def __init__(self, model: Any, sharded: bool = False) -> None:
        self.model = shallow_copy(model, attention="normfast")
        self.device: torch.device = model.device
        self.positions, self.kept_blocks = position_table_size(model), 0
        on_cpu = self.device.type == "cpu"
        self.chunk = None if sharded else _CPU_CHUNK if on_cpu else _GPU_CHUNK
        # An encoder-decoder's positions come from the host, and so does the choice of experts.
        needs_host = sharded or model.config.is_encoder_decoder or family_of(model).experts
        self.uses_graphs = not (on_cpu or needs_host) and bool(backend.candidates(self.device))

    def keep_output(self, blocks: int) -> None:
        """From now on, also store each token's state after this many blocks, for a replay."""
        block, self.kept_blocks = find_blocks(self.model)[blocks - 1], blocks
        vars(block)["forward"] = partial(_keeping_output, block.forward)

    def logits(self, layout: Layout, **inputs: Any) -> Tensor:
        """Return the model's logits for `inputs`, as [tokens, V]."""
        output = in_layout(layout, self.model, **inputs, use_cache=False, return_dict=True)
        logits: Tensor = output.logits
        return logits.flatten(0, 1)

    def __call__(self, tokens: Tensor, layout: Layout, wanted: Tensor | None = None) -> Tensor:
        """Return a causal model's logits after tokens[wanted], or after all of the [N] `tokens`."""
        tokens = tokens.view(layout.positions.shape)
        return self.logits(
            layout,
            input_ids=tokens,
            position_ids=layout.positions,
            attention_mask=torch.ones_like(tokens),
            logits_to_keep=0 if wanted is None else wanted,
        )


def _chunks(prompts: Sequence[Span], size: int | None) -> Iterator[list[Span]]:
    """Group spans into at most `size` tokens. Only a span that is longer than that is cut."""
    size = size or sum(prompt.end for prompt in prompts)
    chunk: list[Span] = []
    room = size
    for row, _, length in prompts:
        for start in range(0, length, size):
            end = min(start + size, length)
            if end - start > room:
                yield chunk
                chunk, room = [], size
            chunk.append(Span(row, start, end))
            room -= end - start
    yield chunk


def _step(model: PackedModel, cache: Cache, table: Tensor, lengths: Tensor) -> Tensor:
    layout = Step(cache, table, lengths)
    return model(cache.tokens[layout.slots], layout)


def as_dynamic_cache(cache: Cache, mask: Tensor, into: DynamicCache) -> DynamicCache:
    """Copy each row's keys and values to the places where the [R, L] `mask` is true."""
    slots = cache.table.gather(1, (mask.cumsum(1) - 1).clamp(min=0))
    for index, stored in enumerate(cache.layers.values()):
        into.update(*(states[slots].transpose(1, 2) for states in stored), index)
    return into


class PackedBatch(Batch):
    """Reads each prompt once for all its `samples` rows, and gives each at most `new_tokens`."""

    def __init__(
        self, model: PackedModel, prompts: Sequence[Sequence[int]], samples: int, new_tokens: int
    ) -> None:
        static = model.device.type != "cpu"
        super().__init__(len(prompts) * samples, model.device, static, model.positions)
        self.cache = Cache(prompts, samples, new_tokens, model.device, static=static)
        self.cache.frees_pages &= not model.kept_blocks
        self._model, self._samples = model, samples
        self._prompts = [Span(i * samples, 0, len(prompt)) for i, prompt in enumerate(prompts)]
        self._chunk = model.chunk
        self._graph: Graphed | None = None

    def prefill(self) -> Tensor:
        cache, prompts, logits = self.cache, self._prompts, []
        self._require_positions(cache.longest, lambda: cache.longest)
        for spans in _chunks(prompts, self._chunk):
            # A chunk that does not end its prompt has no other span.
            ends_prompts = spans[-1].end == prompts[spans[-1].row // self._samples].end
            if (found := self._read(spans, ends_prompts)) is not None:
                logits.append(found)
        return torch.cat(logits).repeat_interleave(self._samples, 0)

    def _read(self, spans: list[Span], is_wanted: bool) -> Tensor | None:
        """Add the spans to the cache, and return the logits after each if they are wanted."""
        cache = self.cache
        layout = Extend(cache.table, spans, cache)
        last = cache.lengths.new_tensor([span.end - span.start for span in spans]).cumsum(0) - 1
        logits = self._model(cache.tokens[layout.slots], layout, wanted=last)
        return logits if is_wanted else None

    def reorder(self, parents: Tensor) -> None:
        self.cache.follow(self.rows, self.select(parents))

    def _extend(self, tokens: Tensor) -> Tensor:
        cache, rows = self.cache, self.rows
        table, stored = cache.table, cache.tokens
        cache.append(rows, tokens)
        self._require_positions(cache.longest, lambda: int(cache.lengths[rows].max()))
        if not self._model.uses_graphs:
            return self._forward(
                tokens, self.select(cache.table[:, : cache.longest]), self.select(cache.lengths)
            )
        if self._graph is None or cache.table is not table or cache.tokens is not stored:
            self._graph = None  # the cache has grown and moved. The next graph reuses this memory.
            step = partial(_step, self._model, cache, cache.table, cache.lengths)
            self._graph = Graphed(step, self._model.device)
        return self._graph()

    def _forward(self, tokens: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
        """Return the logits after `tokens`, which are the last of these rows of the cache."""
        return self._model(tokens, Step(self.cache, table, lengths))

    def export_cache(self, mask: Tensor) -> Any:
        new = mask.new_ones(len(mask), int(self.cache.lengths[0] - mask[0].sum()))
        empty = DynamicCache(config=self._model.model.config)
        return as_dynamic_cache(self.cache, torch.cat([mask, new], 1), empty)
