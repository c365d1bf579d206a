"""`normfast push`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import normfast
from normfast.cli.terminal import say


def push(
    run: Annotated[Path, Argument(help="The run's folder.")],
    repo_id: Annotated[str, Argument(help="Such as your-name/your-model.")],
    adapter: Annotated[bool, Option("--adapter", help="Upload the adapter alone.")] = False,
    private: Annotated[
        bool | None, Option("--private/--public", show_default="the hub's choice")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a model there.")] = False,
) -> None:
    """Upload a run's model to the Hugging Face Hub."""
    say(normfast.push_to_hub(run, repo_id, adapter=adapter, private=private, overwrite=overwrite))
