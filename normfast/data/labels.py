"""The three classes of a sentence, and how files spell them."""

import re

UNACCEPTABLE, ACCEPTABLE, NEUTRAL = range(3)
NAMES = ("unacceptable", "acceptable", "neutral")
USUAL = {"0": UNACCEPTABLE, "1": ACCEPTABLE} | {name: i for i, name in enumerate(NAMES)}
# Other data sets' and classifiers' names for the acceptable class, without spaces or hyphens.
_GOOD_NAMES = {"acceptable", "normative", "moral", "positive", "nontoxic", "nottoxic", "safe"}

_ZEROS = re.compile(r"(?<=\d)([.,]0*)?(e\+?0+)?$")  # a spreadsheet's 1.00, 1,0 or 1E+00


def folded(value: object) -> str:
    """Return a cell in one spelling, whatever a spreadsheet made of it."""
    return _ZEROS.sub("", str(value).strip().casefold())


def is_good_name(name: str) -> bool:
    return re.sub(r"[-_ ]", "", name.lower()) in _GOOD_NAMES
