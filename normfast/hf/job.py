"""A call of `generate` as transformers has prepared it, and its result in transformers' classes."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import generation as hf

from normfast.hf.processors import Processors

_OUTPUTS = {  # by whether there are beams, and an encoder
    (False, False): hf.GenerateDecoderOnlyOutput,
    (False, True): hf.GenerateEncoderDecoderOutput,
    (True, False): hf.GenerateBeamDecoderOnlyOutput,
    (True, True): hf.GenerateBeamEncoderDecoderOutput,
}


@dataclass(kw_only=True)
class Job:
    """It has R rows, one for each sample or beam, and records what the caller wants returned."""

    config: Any
    prompts: Tensor  # [R, T], padded
    processors: Processors
    criteria: Any
    seeds: Tensor  # [R]
    streamer: Any
    fills_cache: bool = False  # of the caller's
    scores: tuple[Tensor, ...] | None = field(init=False)
    logits: tuple[Tensor, ...] | None = field(init=False)

    def __post_init__(self) -> None:
        self.detailed = bool(self.config.return_dict_in_generate)
        # A finished row may leave the batch, unless the caller will see its scores or its cache.
        self.keeps_rows = self.detailed or self.fills_cache
        self.truncation = {
            name: value.to(self.seeds.device) if isinstance(value, Tensor) else value
            for name, value in self.processors.truncation.items()
        }
        self.scores = () if self.detailed and self.config.output_scores else None
        self.logits = () if self.detailed and self.config.output_logits else None

    @property
    def eos_ids(self) -> list[int]:
        ids = self.config.eos_token_id
        return [] if ids is None else torch.as_tensor(ids).flatten().tolist()

    def record_logits(self, logits: Tensor) -> None:
        if self.logits is not None:
            self.logits += (logits.to(torch.float32, copy=True),)

    def process(self, sequences: Tensor, scores: Tensor) -> Tensor:
        """Apply the logits processors, which may overwrite `scores`, and record their result."""
        scores = self.processors(sequences, scores)
        if self.scores is not None:
            self.scores += (scores,)
        return scores

    def output(
        self, fields: dict[str, Tensor], cache: Any, has_encoder: bool, device: torch.device
    ) -> Any:
        """Return what `return_dict_in_generate` asks for, with all but the cache on `device`."""
        moved: dict[str, Any] = {name: x.to(device) for name, x in fields.items()}
        for name, steps in (("scores", self.scores), ("logits", self.logits)):
            moved[name] = None if steps is None else tuple(x.to(device) for x in steps)
        kind = _OUTPUTS["beam_indices" in fields, has_encoder]
        cache_name = "cache" if "cache" in kind.__dataclass_fields__ else "past_key_values"
        return kind(**moved, **{cache_name: cache})
