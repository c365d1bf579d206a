"""What commands print. Users' text is never read as markup or as control codes."""

import json
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import typer

from normfast import storage


def inert(text: object) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda m: repr(m[0])[1:-1], str(text))


def say(text: object, end: str = "\n") -> None:
    print(inert(text), end=end, flush=True)


def say_table(rows: Sequence[Mapping[str, str]]) -> None:
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        say("  ".join(map(str.ljust, line, widths)).rstrip())


@contextmanager
def new_output(output: Path | None) -> Iterator[Path | None]:
    """Claim `--output` before the work, and yield the path to write it at, if it was given."""
    with nullcontext() if output is None else storage.new_file(output) as draft:
        yield draft


def write_jsonl(records: Iterable[Mapping[str, Any]], draft: Path | None) -> None:
    """Write to a path from `new_output`, or else to the terminal."""
    if draft is None:
        for record in records:
            say(json.dumps(record))
        return
    with draft.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


def share(estimate: Mapping[str, Any]) -> str:
    """Return a share and its 95% interval."""
    if None in estimate.values():
        return "undefined" if estimate["value"] is None else f"{estimate['value']:.1%}"
    return "{value:.1%} (95% CI {low:.1%} to {high:.1%})".format_map(estimate)


def _warn(message: Warning | str, *_: object, **__: object) -> None:
    print(f"Warning: {inert(message)}", file=sys.stderr)


def run(app: typer.Typer) -> None:
    """Run `app`, turning bad input into one line and a failing exit status."""
    warnings.showwarning = _warn
    try:
        app()
    except (ValueError, OSError, MemoryError) as error:
        sys.exit(inert("\n".join([f"Error: {error}", *getattr(error, "__notes__", ())])))
