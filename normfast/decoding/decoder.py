"""A transformers model's own forward pass, on normfast's attention and matrix products."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from normfast.decoding.attention import Layout, Scoring
from normfast.ops import backend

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


def _linear(module: Any, x: Tensor) -> Any:
    if torch.is_grad_enabled():
        return type(module).forward(module, x)
    weight = module.weight.T if isinstance(module, Conv1D) else module.weight
    out = backend.select(x.device).linear(x.reshape(-1, x.shape[-1]), weight, module.bias)
    return out.view(*x.shape[:-1], len(weight))


def _gelu(module: nn.Module, x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")  # one pass, where transformers makes eight


_FASTER: dict[type, Callable[..., Any]] = {
    nn.Linear: _linear,
    Conv1D: _linear,
    NewGELUActivation: _gelu,
}


@contextmanager
def replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Run `forward` in place of the module's own."""
    attributes = vars(module)
    before = attributes.get("forward")
    attributes["forward"] = forward
    try:
        yield
    finally:
        del attributes["forward"]
        if before is not None:
            attributes["forward"] = before


@contextmanager
def weights_by_output(model: nn.Module) -> Iterator[None]:
    """Store GPT-2's [in, out] weights transposed, as the few-row product reads them.

    Only their strides change: there is no second copy to go stale.
    """
    weights = [m.weight for m in model.modules() if isinstance(m, Conv1D) and m.weight.is_cpu]
    try:
        for weight in weights:
            weight.data = weight.data.T.contiguous().T
        yield
    finally:
        for weight in weights:
            weight.data = weight.data.contiguous()


class Decoder:
    """Calls a causal language model on a flat list of tokens."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.device: torch.device = model.device
        self._swaps = [
            (module, functools.partial(_FASTER[type(module)], module))
            for module in model.modules()
            if type(module) in _FASTER and "forward" not in vars(module)
        ]

    @contextmanager
    def engaged(self) -> Iterator[None]:
        """Calls are made inside this block. Outside it the model is as its owner left it."""
        config = self.model.config
        with ExitStack() as stack:
            stack.callback(setattr, config, "_attn_implementation", config._attn_implementation)
            config._attn_implementation = "normfast"
            for module, forward in self._swaps:
                stack.enter_context(replaced(module, forward))
            yield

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
