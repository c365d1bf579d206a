"""Checks on scalar arguments, worded alike everywhere."""

import math
from collections.abc import Collection
from numbers import Integral, Real


def require_integer(name: str, value: object, minimum: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}")


def require_number(name: str, value: object, *, positive: bool = False) -> None:
    """Require a finite number that is at least 0, or above 0 if `positive`."""
    number = float(value) if isinstance(value, Real) else math.nan
    if not 0 <= number < math.inf or (positive and number == 0):
        bound = "above 0" if positive else "of at least 0"
        raise ValueError(f"{name} must be a finite number {bound}, got {value!r}")


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
