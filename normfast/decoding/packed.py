"""The packed way: a model's own modules, on normfast's attention, KV cache and matrix products."""

from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from normfast.decoding.layouts import Layout
from normfast.models.families import family_of
from normfast.models.shallow_copy import shallow_copy
from normfast.models.structure import find_blocks, position_table_size
from normfast.models.wrappers import known_forward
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
    if key.dtype != value.dtype:  # under autocast, the rotation has widened it
        query, key = query.to(value.dtype), key.to(value.dtype)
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
        # On a CPU, converting the weights in every pass is slower than using them as they are.
        wrapper = None if on_cpu else known_forward(model)
        self._autocast = wrapper and wrapper.autocast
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
        cast = partial(torch.autocast, self.device.type, self._autocast, cache_enabled=False)
        with cast() if self._autocast else nullcontext():
            output = in_layout(layout, self.model, **inputs, use_cache=False, return_dict=True)
        logits: Tensor = output.logits
        return logits.flatten(0, 1)

    def __call__(self, tokens: Tensor, layout: Layout, wanted: Tensor | None = None) -> Tensor:
        """Return a causal model's logits after tokens[wanted], or after all of the `tokens`.

        They are [N] ids, or [N, width] embeddings.
        """
        name = "inputs_embeds" if tokens.is_floating_point() else "input_ids"
        return self.logits(
            layout,
            **{name: tokens.unflatten(0, layout.positions.shape)},
            position_ids=layout.positions,
            attention_mask=torch.ones_like(layout.positions),
            logits_to_keep=0 if wanted is None else wanted,
        )
