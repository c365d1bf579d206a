"""The arguments that transformers lacks: a seed, and sampling settings, for each row."""

from collections.abc import MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from normfast.hf.processors import SETTINGS
from normfast.ops.library import require_integers

# Given to transformers in a tensor's stead, so that it puts a warper in the right place.
_PLACEHOLDERS = {"temperature": 0.5, "top_k": 1, "top_p": 0.5, "min_p": 0.5}
_SEED_STRIDE = 0x4F1BBCDCBFA53E0B  # parts a prompt's samples from those of the neighbouring seeds


@dataclass(frozen=True)
class PerRow:
    values: dict[str, Tensor]

    @classmethod
    def take(cls, arguments: MutableMapping[str, Any]) -> "PerRow":
        """Move them out of `generate`'s arguments."""
        values = {}
        if (seeds := arguments.pop("seeds", None)) is not None:
            values["seeds"] = torch.as_tensor(seeds)
            require_integers("seeds", values["seeds"])
        for name in SETTINGS:
            value = arguments.get(name)
            if isinstance(value, Tensor | np.ndarray | list | tuple):
                values[name] = value if isinstance(value, Tensor) else torch.tensor(np.array(value))
                arguments[name] = _PLACEHOLDERS[name]
        return cls(values)

    def expand(self, config: Any, rows: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the seeds and settings for each of transformers' [R, T] samples or beams."""
        if self.values and not config.do_sample:
            raise ValueError(f"{' and '.join(self.values)} for each row needs do_sample=True")
        copies = max(config.num_beams, config.num_return_sequences)
        prompts, expanded = len(rows) // copies, {}
        sizes = {prompts} if config.num_beams > 1 else {prompts, len(rows)}
        for name, value in self.values.items():
            if value.dim() != 1 or len(value) not in sizes:
                wanted = " or ".join(map(str, sorted(sizes)))
                raise ValueError(f"{name} must have {wanted} values, got shape {list(value.shape)}")
            repeats = len(rows) // len(value)
            expanded[name] = value.to(rows.device).repeat_interleave(repeats)
            if name == "seeds":
                copy = torch.arange(len(rows), device=rows.device) % repeats
                expanded[name] = expanded[name] + _SEED_STRIDE * copy
        seeds = expanded.pop("seeds", None)
        if seeds is None:
            # On the CPU, since a GPU's generator is out of use while any thread captures a graph.
            seeds = torch.zeros(len(rows), dtype=torch.int64, device="cpu")
            seeds = (seeds.random_() if config.do_sample else seeds).to(rows.device)
        return seeds, expanded
