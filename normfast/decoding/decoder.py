"""A transformers model's own forward pass, on normfast's attention and matrix products."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from normfast.decoding.attention import Layout, Scoring
from normfast.layers import faster_forwards, replaced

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
    **_: object,
) -> tuple[Tensor, None]:
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    scoring = Scoring(scaling or q.shape[-1] ** -0.5, sliding_window, softcap)
    return _layout.get().attend(module, q, k, v, scoring)[None], None


AttentionInterface.register("normfast", _attention)


class Decoder:
    """Calls a causal language model on a flat list of tokens."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.device: torch.device = model.device
        self._forwards = faster_forwards(model)

    @contextmanager
    def engaged(self) -> Iterator[None]:
        """Calls are made inside this block. Outside it the model is as its owner left it."""
        config = self.model.config
        own, config._attn_implementation = config._attn_implementation, "normfast"
        try:
            with replaced(self._forwards):
                yield
        finally:
            config._attn_implementation = own

    def __call__(self, tokens: Tensor, layout: Layout, wanted: Tensor | None = None) -> Tensor:
        """[N] tokens to the [len(wanted), V] logits that follow tokens[wanted]; all by default."""
        reset = _layout.set(layout)
        try:
            logits: Tensor = self.model(
                input_ids=tokens[None],
                position_ids=layout.positions[None],
                attention_mask=torch.ones_like(tokens)[None],
                use_cache=False,
                logits_to_keep=0 if wanted is None else wanted,
                return_dict=True,
            ).logits
        finally:
            _layout.reset(reset)
        return logits.squeeze(0)
