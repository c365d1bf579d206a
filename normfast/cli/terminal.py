"""What commands print. Users' text is never read as markup or as control codes."""

import re
import sys
import warnings
from collections.abc import Mapping
from typing import Any

import typer


def _inert(text: object) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda m: repr(m[0])[1:-1], str(text))


def say(text: object, end: str = "\n") -> None:
    print(_inert(text), end=end, flush=True)


def share(estimate: Mapping[str, Any]) -> str:
    """A share and its 95% interval."""
    if None in estimate.values():
        return "undefined" if estimate["value"] is None else f"{estimate['value']:.1%}"
    return "{value:.1%} (95% CI {low:.1%} to {high:.1%})".format_map(estimate)


def _warn(message: Warning | str, *_: object, **__: object) -> None:
    print(f"Warning: {_inert(message)}", file=sys.stderr)


def run(app: typer.Typer) -> None:
    """Run `app`, turning bad input into one line and a failing exit status."""
    warnings.showwarning = _warn
    try:
        app()
    except (ValueError, OSError, MemoryError) as error:
        sys.exit(f"Error: {_inert(error)}")
