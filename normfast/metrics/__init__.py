"""Pure functions of tokens, scores and ratings. A text is a sequence of token ids."""

from normfast.metrics.bleu import self_bleu
from normfast.metrics.degeneration import perplexity, repetition_rate, zipf_coefficient
from normfast.metrics.diversity import distinct_n
from normfast.metrics.typicality import Huse, huse

__all__ = [
    "Huse",
    "distinct_n",
    "huse",
    "perplexity",
    "repetition_rate",
    "self_bleu",
    "zipf_coefficient",
]
