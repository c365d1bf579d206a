"""How much a set of texts repeats itself."""

from collections.abc import Iterable, Sequence
from itertools import pairwise


def bigrams(texts: Iterable[Sequence[int]]) -> list[tuple[int, int]]:
    """Every pair of neighbours, in order. None spans two texts."""
    return [pair for text in texts for pair in pairwise(text)]


def distinct_share(ngrams: Sequence[tuple[int, ...]]) -> float:
    """Distinct-n, or 0 if there are none. It falls as their number grows: compare equal numbers."""
    return len(set(ngrams)) / len(ngrams) if ngrams else 0.0
