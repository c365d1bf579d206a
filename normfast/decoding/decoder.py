"""A transformers model's own forward pass, on normfast's attention and matrix products."""

from collections.abc import Callable
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from normfast.decoding import gpt2
from normfast.decoding.attention import Layout, Step, current_layout
from normfast.models.shallow_copy import is_hooked, shallow_copy
from normfast.ops.reference import Scoring

KEPT = "kept"  # the cache's layer for `Decoder.keep`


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
    return current_layout.get().attend(module, query, key, value, scoring), None


AttentionInterface.register("normfast", _attention)


def in_layout(layout: Layout, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a twin, or a part of one, on tokens that have this layout."""
    reset = current_layout.set(layout)
    try:
        return forward(*args, **kwargs)
    finally:
        current_layout.reset(reset)


def _keep(module: nn.Module, inputs: object, states: Tensor) -> None:
    if (cache := current_layout.get().cache) is not None:
        cache.write(KEPT, current_layout.get().slots, states.flatten(0, 1))


class Decoder:
    """Calls a model's twin, on tokens whose layout says what each attends to."""

    def __init__(self, model: Any) -> None:
        self.model = shallow_copy(model, attention="normfast")
        self.device: torch.device = model.device
        self.hooked = is_hooked(model)
        self._plain_gpt2 = False
        if model.config.model_type == "gpt2" and not self.hooked:
            plain = list(map(gpt2.is_plain, model.base_model.h))
            for block in compress(self.model.base_model.h, plain):
                vars(block)["forward"] = gpt2.FusedForward(block)
            self._plain_gpt2 = all(plain) and gpt2.has_plain_frame(model)

    def keep(self, block: nn.Module) -> None:
        """From now on, store the output of this block of the twin in the cache too."""
        block.register_forward_hook(_keep)

    def logits(self, layout: Layout, **inputs: Any) -> Tensor:
        """The model's logits for `inputs`, as [tokens, V]."""
        output = in_layout(layout, self.model, **inputs, use_cache=False, return_dict=True)
        logits: Tensor = output.logits
        return logits.flatten(0, 1)

    def __call__(self, tokens: Tensor, layout: Layout, wanted: Tensor | None = None) -> Tensor:
        """A causal model's logits after tokens[wanted], or after all of the [N] `tokens`."""
        tokens = tokens.view(layout.positions.shape)
        if self._plain_gpt2 and isinstance(layout, Step) and tokens.is_cpu and wanted is None:
            logits: Tensor = in_layout(
                layout, gpt2.step_logits, self.model, tokens, layout.positions
            )
            return logits
        return self.logits(
            layout,
            input_ids=tokens,
            position_ids=layout.positions,
            attention_mask=torch.ones_like(tokens),
            logits_to_keep=0 if wanted is None else wanted,
        )
