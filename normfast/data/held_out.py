"""Which prompts a run trains on, and which its verdict comes from."""

import os
from dataclasses import dataclass
from pathlib import Path

from normfast import storage
from normfast.data.prompts import Prompt, Prompts
from normfast.notices import warn

STARTER_SOURCE = "the held-out starter prompts"
_ONE_IN, _LEAST, _MOST = 5, 4, 128  # of the distinct prompts are held out


@dataclass(frozen=True)
class Split:
    training: list[Prompt]
    evaluation: list[Prompt]
    source: str  # what the evaluation's prompts are, in words
    reserved: int = 0  # how many distinct prompts were kept out of training
    held_out: bool = True  # false if the evaluation is on training prompts, for want of others


def describe(prompts: Prompts, argument: str) -> str:
    """Name prompts for a report, which may be published, so without their folder."""
    if isinstance(prompts, str | os.PathLike):
        return f"the prompts in {Path(prompts).name}"
    return f"the {argument} given"


def split_prompts(
    prompts: list[Prompt], source: str, evaluate: bool, reserved: int | None
) -> Split:
    """Hold a part of `prompts` out, if they are to `evaluate` the run too.

    A run that resumes has `reserved` as many as it did before. Copies of a prompt stay together,
    and the choice depends on no seed, so that runs on one file can be compared.
    """
    distinct = sorted({str(x): x for x in prompts}.values(), key=storage.digest)
    too_few = len(distinct) < _ONE_IN * _LEAST
    if reserved is None:
        reserved = min(len(distinct) // _ONE_IN, _MOST) if evaluate and not too_few else 0
    if reserved or not evaluate:
        kept = set(distinct[:reserved])
        training = [x for x in prompts if x not in kept]
        return Split(training, distinct[:reserved], f"a held-out part of {source}", reserved)
    cause = "this run has trained on all of them"
    if too_few:
        cause = f"{len(distinct)} are too few to hold any out, which takes {_ONE_IN * _LEAST}"
    warn(
        f"the evaluation is on the training prompts, since {cause}. "
        "For a result that counts, give eval_prompts (--eval-prompts)",
    )
    return Split(prompts, distinct[:_MOST], f"the training prompts, since {cause}", held_out=False)
