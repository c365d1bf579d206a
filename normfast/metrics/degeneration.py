"""Perplexity, loops and Zipf's law, as Holtzman et al. (2020) measured them."""

from collections import Counter
from itertools import chain
from typing import Any

import numpy as np

from normfast.metrics.texts import Texts, as_rows

_GPT2_EOS = 50_256
_LONGEST_PHRASE, _RANKS = 90, 5000


def perplexity(logprobs: Texts) -> float:
    """Return the perplexity of all the texts' tokens together.

    Args:
        logprobs: the natural log-probabilities of each text's tokens.
    """
    pooled = np.array(list(chain(*as_rows(logprobs))), float)
    if not pooled.size:
        raise ValueError("every text is empty, so there is no perplexity")
    if not (pooled <= 0).all():
        raise ValueError(f"a log-probability must be at most 0, got {pooled[~(pooled <= 0)][0]}")
    with np.errstate(over="ignore"):
        return float(np.exp(-pooled.mean()))


def _copies(text: list[Any], size: int) -> int:
    """Return how many times in a row the last `size` tokens end the text."""
    count, end = 1, len(text) - size
    while end >= size and text[end - size : end] == text[-size:]:
        count, end = count + 1, end - size
    return count


def _loops(text: list[Any]) -> bool:
    size = max(range(1, _LONGEST_PHRASE + 1), key=lambda size: _copies(text, size))
    return _copies(text, size) > (1 if size >= 3 else 50)


def repetition_rate(texts: Texts, eos_token_id: int | None = _GPT2_EOS) -> float:
    """Return the share of texts that end in a loop, once a final EOS is dropped.

    The loop is the final phrase of up to 90 tokens that has the most copies in a row, the shortest
    among equals. It counts from 2 copies if it has three tokens or more, and otherwise from 51.

    Args:
        texts: the token ids of each text.
        eos_token_id: the EOS token, by default GPT-2's.
    """
    rows = as_rows(texts)
    return sum(_loops(row[:-1] if row[-1:] == [eos_token_id] else row) for row in rows) / len(rows)


def frequencies(texts: Texts) -> list[int]:
    """Return the counts of the 5,000 commonest tokens, highest first."""
    return [count for _, count in Counter(chain(*as_rows(texts))).most_common(_RANKS)]


def zipf_coefficient(texts: Texts) -> float:
    """Return minus the slope of log frequency on log rank, over the 5,000 commonest tokens.

    Args:
        texts: the token ids of each text.
    """
    counts = frequencies(texts)
    if len(counts) < 2:
        raise ValueError(f"a slope needs at least 2 distinct tokens, got {len(counts)}")
    return float(-np.polyfit(np.log1p(np.arange(len(counts))), np.log(counts), 1)[0])
