"""`normfast info`."""

from importlib.metadata import version
from typing import Annotated

import torch
from typer import Exit, Option

import normfast
from normfast.cli.terminal import say
from normfast.devices import usable_devices
from normfast.ops import backend
from normfast.ops.check import check as verdicts


def info(
    check: Annotated[bool, Option("--check", help="Test every back end on this machine.")] = False,
) -> None:
    """Show the back ends and the instruction set in use."""
    cpu, *gpus = usable_devices()
    facts = {
        "normfast": normfast.__version__,
        "torch": torch.__version__,
        "transformers": version("transformers"),
        **backend.select(cpu).describe(),
        **{str(gpu): f"the {backend.select(gpu).name} back end" for gpu in gpus},
    }
    for name, value in facts.items():
        say(f"{name + ':':<17}{value}")
    failed = False
    for device in (cpu, *gpus) if check else ():
        for verdict in verdicts(device):
            say(f"{verdict.name}: {verdict.outcome}")
            failed |= verdict.failed
    if failed:
        raise Exit(1)
