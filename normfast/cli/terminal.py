"""What commands share. Users' text is never read as markup or as control codes."""

import re
import sys
import warnings
from typing import Annotated

import typer

DeviceOption = Annotated[
    str | None, typer.Option(help="Such as cpu or cuda:1.", show_default="a CUDA GPU, or the CPU")
]


def _inert(text: object) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda m: repr(m[0])[1:-1], str(text))


def say(text: object, end: str = "\n") -> None:
    print(_inert(text), end=end, flush=True)


def _warn(message: Warning | str, *_: object, **__: object) -> None:
    print(f"Warning: {_inert(message)}", file=sys.stderr)


def run(app: typer.Typer) -> None:
    """Run `app`, turning bad input into one line and a failing exit status."""
    warnings.showwarning = _warn
    try:
        app()
    except (ValueError, OSError) as error:
        sys.exit(f"Error: {_inert(error)}")
