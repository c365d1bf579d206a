"""Decoding methods, by the names that users give them."""

import re
from dataclasses import dataclass, fields
from typing import Any, Self

import torch

from normfast.ops.filters import make_filters

PUBLISHED = (
    "greedy",
    "beams=16",
    "sampling",
    "temperature=0.9",
    "top_k=40",
    "top_k=640",
    "top_p=0.95",
)
_ALIASES = {"greedy": "temperature=0", "sampling": "temperature=1"}


@dataclass(frozen=True, kw_only=True)
class Method:
    beams: int = 1
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    @classmethod
    def parse(cls, name: str) -> Self:
        text = re.sub(r"\s", "", name.lower()).replace("top-", "top_").replace("min-", "min_")
        kinds: dict[str, Any] = {field.name: field.type for field in fields(cls)}
        try:
            pairs = [part.split("=") for part in _ALIASES.get(text, text).split(",")]
            given = {key: kinds[key](value) for key, value in pairs}
        except (KeyError, ValueError):
            raise ValueError(
                f"unknown method {name!r}: use greedy, sampling, beams=16, or settings among "
                "temperature, top_k, top_p and min_p, such as 'temperature=0.8,top_p=0.9'"
            ) from None
        if "beams" in given and (len(given) > 1 or given["beams"] < 2):
            raise ValueError(f"method {name!r}: give at least 2 beams, and no other setting")
        method = cls(**given)
        make_filters(torch.empty(1, 1), *method.filters.values())
        return method

    @property
    def filters(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "beams"}

    @property
    def is_random(self) -> bool:
        return self.beams == 1 and self.temperature > 0

    def __str__(self) -> str:
        changed = [f"{k}={v}" for k, v in vars(self).items() if v != getattr(Method, k)]
        return "greedy" if not self.temperature else ",".join(changed) or "sampling"
