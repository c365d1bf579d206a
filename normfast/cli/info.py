"""`normfast info`."""

from importlib.metadata import version

import torch

import normfast
from normfast.cli.terminal import say
from normfast.ops import backend


def info() -> None:
    """Show the back end and the instruction set in use."""
    facts = {
        "normfast": normfast.__version__,
        "torch": torch.__version__,
        "transformers": version("transformers"),
        **backend.select(torch.device("cpu")).describe(),
    }
    for name, value in facts.items():
        say(f"{name + ':':<17}{value}")
