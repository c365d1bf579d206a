"""A transformers model's own forward pass, on normfast's attention and matrix products."""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from normfast.decoding.attention import Layout
from normfast.layers import twin
from normfast.ops.reference import Scoring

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
    **_: object,
) -> tuple[Tensor, None]:
    bias = None if position_bias is None else position_bias[0, :, -1]
    scoring = Scoring(scaling or query.shape[-1] ** -0.5, sliding_window, softcap, bias)
    return _layout.get().attend(module, query, key, value, scoring), None


AttentionInterface.register("normfast", _attention)


class Decoder:
    """Calls a model's twin, on tokens whose layout says what each attends to."""

    def __init__(self, model: Any) -> None:
        self.model = twin(model, attention="normfast")
        self.device: torch.device = model.device

    def logits(self, layout: Layout, **inputs: Any) -> Tensor:
        """The model's logits for `inputs`, as [tokens, V]."""
        reset = _layout.set(layout)
        try:
            logits: Tensor = self.model(**inputs, use_cache=False, return_dict=True).logits
        finally:
            _layout.reset(reset)
        return logits.flatten(0, 1)

    def __call__(self, tokens: Tensor, layout: Layout, wanted: Tensor | None = None) -> Tensor:
        """A causal model's logits after tokens[wanted], or after all of the [N] `tokens`."""
        tokens = tokens.view(layout.positions.shape)
        return self.logits(
            layout,
            input_ids=tokens,
            position_ids=layout.positions,
            attention_mask=torch.ones_like(tokens),
            logits_to_keep=0 if wanted is None else wanted,
        )
