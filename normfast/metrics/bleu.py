"""Self-BLEU, from one count of the whole set's n-grams.

BLEU clips a text's count of an n-gram at the most that any reference has. The references are all
the other texts, so only the text with the highest count is ever clipped, and to the second highest.
"""

from itertools import chain

import numpy as np

from normfast.arguments import require_integer
from normfast.metrics.intervals import Scores
from normfast.metrics.texts import Texts, as_rows

_EPSILON = 0.1  # NLTK's smoothing method 1 counts no match as this much of one


def _matches(ngrams: Scores, owners: Scores, texts: int) -> Scores:
    """Return each text's clipped count of matches, from each occurrence's n-gram and text."""
    pairs, counts = np.unique(ngrams * texts + owners, return_counts=True)
    order = np.lexsort((-counts, pairs // texts))
    (ngrams, owners), counts = np.divmod(pairs[order], texts), counts[order]
    highest = np.diff(ngrams, prepend=-1) != 0
    runner_up = np.append(counts[1:] * ~highest[1:], 0)[: len(counts)]
    return np.bincount(owners, np.where(highest, runner_up, counts), texts)


def _closest_other(lengths: Scores) -> Scores:
    """Return the other text's length that is nearest to each, the shorter among equals."""
    order = lengths.argsort()
    line = np.concatenate([[-np.inf], lengths[order], [np.inf]])
    below, own, above = line[:-2], line[1:-1], line[2:]
    return np.where(own - below <= above - own, below, above)[order.argsort()]


def self_bleu(texts: Texts, n: int = 4) -> float:
    """Return the mean BLEU-n of each text against all the others, with NLTK's smoothing 1.

    It rises with the number of texts, so compare equal numbers. An empty text scores 0.

    Args:
        texts: the token ids of each text.
        n: the longest n-gram.
    """
    require_integer("n", n, 1)
    rows = as_rows(texts, 2)
    lengths = np.array([len(row) for row in rows])
    names: dict[object, int] = {}
    tokens = np.array([names.setdefault(x, len(names)) for x in chain(*rows)], np.int64)
    owners = np.arange(len(rows)).repeat(lengths)
    ends = lengths.cumsum()[owners]
    starts, ngrams, matches = np.arange(len(tokens)), np.zeros_like(tokens), []
    for last in range(n):  # an n-gram is named by the name of its prefix, and its last token
        fits = starts + last < ends[starts]
        starts = starts[fits]
        _, ngrams = np.unique(
            ngrams[fits] * len(names) + tokens[starts + last], return_inverse=True
        )
        matches.append(_matches(ngrams, owners[starts], len(rows)))
    precisions = np.maximum(matches, _EPSILON) / np.maximum(lengths - np.arange(n)[:, None], 1)
    brevity = np.minimum(1 - _closest_other(lengths) / np.maximum(lengths, 1), 0)
    return float((np.exp(brevity + np.log(precisions).mean(0)) * (matches[0] > 0)).mean())
