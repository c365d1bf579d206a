"""`normfast.explain`."""

import warnings
from dataclasses import dataclass
from typing import Any, Literal

import torch

from normfast.generation.generate import STEERING, FastGenerate
from normfast.hf.generate import POSITIONAL
from normfast.hf.per_row import PerRow
from normfast.hf.support import Unsupported

_DESCRIPTIONS = {
    "native": "The blocks run in normfast's own kernels for each step, on its KV cache.",
    "packed": "The model's own modules run on normfast's attention and KV cache, with no padding.",
    "general": "The model's own forward pass and cache run under normfast's loop and sampler.",
    "transformers": "The call goes to transformers' own loop, with a FallbackWarning.",
}
_PROMPTS = ("inputs", "input_ids", "inputs_embeds", "encoder_outputs")


@dataclass(frozen=True)
class Explanation:
    """How a call of `generate` would run. `print` shows it as sentences.

    Attributes:
        way: "native", "packed", "general" or "transformers", from the fastest to the slowest.
        reasons: why it cannot run in the next faster way.
        no_drafts: why it will decode without drafts, if it asks for some.
    """

    way: Literal["native", "packed", "general", "transformers"]
    reasons: tuple[str, ...]
    no_drafts: str | None = None

    def __str__(self) -> str:
        lines = [f"{self.way}: {_DESCRIPTIONS[self.way]}"]
        if self.reasons:
            lines += ["It runs no faster way because:", *(f"- {x}" for x in self.reasons)]
        if self.no_drafts:
            lines.append(f"It decodes without drafts: {self.no_drafts}.")
        return "\n".join(lines)


def explain(model: Any, *args: Any, **kwargs: Any) -> Explanation:
    """Say how `generate(model, *args, **kwargs)` would run, and why, without generating.

    Args:
        model: as for `generate`.
        *args: as for `generate`.
        **kwargs: as for `generate`. With no prompt among them, a prompt of one token is assumed.

    Returns:
        An `Explanation`. Its `way` is "native", "packed", "general" or "transformers", and its
        `reasons` say why it is no faster one.

    Raises:
        ValueError: transformers refuses the arguments.

    Example:
        ```python
        print(normfast.explain(model, **inputs, num_beams=4))
        ```
    """
    fast = FastGenerate.of(model)
    arguments = dict(**dict(zip(POSITIONAL, args, strict=False)), **kwargs)
    arguments = {name: value for name, value in arguments.items() if name not in STEERING}
    if all(arguments.get(name) is None for name in _PROMPTS):
        ids = torch.zeros(1, 1, dtype=torch.int64, device=fast.model.device)
        arguments |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    try:
        # The call would draw its seeds, and transformers may warn of a default that it would use.
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            way, no_drafts = fast.on_custom_loop(arguments, PerRow.take(arguments), dry_run=True)
    except Unsupported as unsupported:
        return Explanation("transformers", (str(unsupported),))
    return Explanation(way.name, way.reasons, no_drafts)
