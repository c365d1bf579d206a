"""Texts as the metrics take them."""

from collections.abc import Iterable
from typing import Any

Texts = Iterable[Iterable[Any]]


def as_rows(texts: Texts, least: int = 1) -> list[list[Any]]:
    """Return lists of plain values, since a tensor's elements would hash by identity."""
    rows = []
    for text in texts:
        if isinstance(text, str) or not isinstance(text, Iterable) or getattr(text, "ndim", 1) != 1:
            raise TypeError(f"each text must be a sequence of tokens, got {text!r:.60}")
        rows.append(text.tolist() if hasattr(text, "tolist") else list(text))
    if len(rows) < least:
        raise ValueError(f"this needs at least {least} text{'s' * (least > 1)}, got {len(rows)}")
    return rows
