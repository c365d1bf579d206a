"""How much a set of texts repeats itself."""

from collections.abc import Iterable, Sequence

from normfast.arguments import require_integer
from normfast.metrics.texts import Texts, as_rows


def ngrams(texts: Iterable[Sequence[int]], n: int) -> list[tuple[int, ...]]:
    """Return every run of n tokens, in order. None spans two texts."""
    return [tuple(text[i : i + n]) for text in texts for i in range(len(text) - n + 1)]


def distinct_n(texts: Texts, n: int = 2, limit: int | None = None) -> float:
    """Return the share of the n-grams that are distinct, or 0 if there are none.

    Args:
        texts: the token ids of each text.
        n: the tokens in an n-gram.
        limit: take only the first so many n-grams. The share falls as their number grows, so
            compare equal numbers.
    """
    require_integer("n", n, 1)
    if limit is not None:
        require_integer("limit", limit, 0)
    counted = ngrams(as_rows(texts), n)[:limit]
    return len(set(counted)) / len(counted) if counted else 0.0
