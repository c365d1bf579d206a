"""`normfast info`."""

from importlib.metadata import version
from typing import Annotated

import torch
from typer import Exit, Option

import normfast
from normfast.cli.terminal import say
from normfast.devices import choose_device, has_bf16, usable_devices
from normfast.ops import backend
from normfast.ops.check import check as verdicts
from normfast.ops.library import FLOATS


def _explain(name: str) -> None:
    from normfast.models.load import load_generator

    model = load_generator(name, "auto").to(choose_device())
    say(f"{'model:':<17}{name} ({model.config.model_type}, {model.dtype}, on {model.device})")
    say(f"{'way:':<17}{normfast.explain(model, max_new_tokens=1)}")


def info(
    check: Annotated[bool, Option("--check", help="Test every back end on this machine.")] = False,
    model: Annotated[
        str | None, Option(help="Say how this model would run, and why: a hub name or a folder.")
    ] = None,
) -> None:
    """Show the back ends and the instruction set in use, or how a model would run."""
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
    if model is not None:
        _explain(model)
    failed = False
    for device in (cpu, *gpus) if check else ():
        # A GPU that lacks bf16 may also lack cuBLAS's products in it, which is no fault of ours.
        lacks = None if device == cpu or has_bf16(device) else torch.bfloat16
        for verdict in verdicts(device, [x for x in FLOATS if x != lacks]):
            say(f"{verdict.name}: {verdict.outcome}")
            failed |= verdict.failed
    if failed:
        raise Exit(1)
