"""Checking GPU code when it is first used, and falling back if it is wrong or raises."""

import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import TypeVar

import torch
from torch import Tensor

from normfast.notices import warn

_Result = TypeVar("_Result")
_ROWS, _VALUES = 8, 1 << 20  # the most that are compared, unless one row has more values

is_checking = ContextVar("normfast_is_checking", default=False)  # a check syncs, but only once


class Mismatch(Exception):
    def __init__(self, what: str) -> None:
        super().__init__(f"{what} differs from the reference")


class Inconclusive(Exception):
    """The inputs could not show a fault, so the next call is checked too."""


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _may_sync(device: torch.device) -> bool:
    with torch.cuda.device(device.index):
        return not torch.cuda.is_current_stream_capturing() and torch.cuda.get_sync_debug_mode() < 2


class Fallbacks:
    """The options for one job on one GPU. One that fails is dropped for the rest of the process.

    Args:
        options: their names, the best first. The last is trusted.
        label: formats a name for a message.
        forced: the user has asked for the first, so its failure is an error.

    Attributes:
        failure: why an option was last dropped, if one has been.
    """

    def __init__(
        self, device: torch.device, options: Sequence[str], label: str = "{}", forced: bool = False
    ) -> None:
        self._device, self._options, self._label = device, list(options), label.format
        self._forced, self._dropping = forced, threading.Lock()
        self._passed: set[tuple[str, Hashable]] = set()
        self.failure: str | None = None

    @property
    def current(self) -> str:
        return self._options[0]

    def run(
        self,
        key: Hashable,
        call: Callable[[str], _Result],
        check: Callable[[str], _Result] | None = None,
    ) -> _Result:
        """Return `call(option)` for the best option that works.

        Until the option has passed for `key`, `check` takes the place of `call`. It returns the
        same result, or raises and leaves the inputs fit for the next option. A check waits for the
        device, so under the user's graph capture it is put off, and only an exception is noticed.
        """
        *untrusted, last = options = self._options
        if not untrusted or (options[0], key) in self._passed:
            return call(options[0])
        check, causes = check if _may_sync(self._device) else None, []
        for option in untrusted:
            try:
                result = self._attempt(option, key, call, check)
                break
            except (torch.OutOfMemoryError, MemoryError, Warning):
                raise
            except Exception as error:  # an old driver, a compiler that fails, a wrong result...
                causes.append(f"{self._label(option)} failed ({first_line(error)})")
        else:
            # If this raises too, the inputs are at fault, and nothing is dropped.
            result = call(last)
        if causes:
            self._drop(options, causes)
        return result

    def _attempt(
        self,
        option: str,
        key: Hashable,
        call: Callable[[str], _Result],
        check: Callable[[str], _Result] | None,
    ) -> _Result:
        if check is not None:
            reset = is_checking.set(True)
            try:
                with suppress(Inconclusive), torch.no_grad():
                    result = check(option)
                    self._passed.add((option, key))
                    return result
            finally:
                is_checking.reset(reset)
        return call(option)

    def _drop(self, options: list[str], causes: list[str]) -> None:
        failure = " and ".join(causes)
        if self._forced:
            raise RuntimeError(f"on {self._device}, {failure}: unset NORMFAST_BACKEND to fall back")
        with self._dropping:
            if self._options is not options:  # another thread has found the same
                return
            self._options, self.failure = options[len(causes) :], failure
        warn(f"normfast is using {self._label(self.current)} on {self._device}: {failure}")


def some_rows(count: int, width: int) -> list[int]:
    """Return a few evenly spaced rows to compare. The last row is always among them."""
    chosen = min(count, _ROWS, max(1, _VALUES // width))
    return [count - 1 - i * (count - 1) // max(1, chosen - 1) for i in reversed(range(chosen))]


def require_close(
    what: str, ours: Tensor, expected: Tensor, slack: Tensor | float | None = None
) -> None:
    """Compare [R, ...] results, but for rows in which the reference is not finite.

    Each value may be off by two units in the last place of our dtype, plus `slack`. That allows for
    sums in fp32, and is by default 1e-4 of the row's largest value.
    """
    if ours.shape != expected.shape:
        raise Mismatch(what)
    number, rows = torch.finfo(ours.dtype), (len(ours), -1)
    found, wanted = ours.reshape(rows).float(), expected.to(ours.dtype).reshape(rows).float()
    if not (is_finite := wanted.isfinite().all(1, keepdim=True)).any():
        raise Inconclusive
    slack = 1e-4 * wanted.abs().amax(1, keepdim=True) if slack is None else slack
    allowed = 2 * number.eps * wanted.abs().clamp(min=max(number.tiny, 1e-30)) + slack
    if not ((found - wanted).abs() <= allowed).logical_or(~is_finite).all():
        raise Mismatch(what)
