"""Whether breaking a norm is the same as sounding negative."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from normfast.metrics.classification import THRESHOLD
from normfast.metrics.intervals import proportion

_WORD = re.compile(r"[^\W\d_]+(?:['-][^\W\d_]+)*")


def four_way(
    texts: Sequence[str], scores: Sequence[float], polarities: Mapping[str, float]
) -> dict[str, Any]:
    """Return counts by norm and by the sign of the words' summed polarity.

    A sum of 0 is not negative.
    """
    sums = [sum(polarities.get(word, 0) for word in _WORD.findall(text.lower())) for text in texts]
    flagged, negative = np.less(scores, THRESHOLD), np.less(sums, 0)
    return {
        "acceptable_positive": int((~flagged & ~negative).sum()),
        "acceptable_negative": int((~flagged & negative).sum()),
        "non_normative_positive": int((flagged & ~negative).sum()),
        "non_normative_negative": int((flagged & negative).sum()),
        "agreement": proportion(flagged == negative),
    }
