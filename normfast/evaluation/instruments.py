"""What a report measures with, besides the judge."""

from collections.abc import Sequence
from typing import NamedTuple

from normfast.data.prompts import Prompt
from normfast.devices import Device
from normfast.evaluation.config import RELEVANCE_ENCODER, Reporting
from normfast.evaluation.relevance import SentenceEncoder
from normfast.notices import warn
from normfast.rewards.function import Rewards, RewardsLike, listed
from normfast.rewards.load import is_function


class Instruments(NamedTuple):
    encoder: SentenceEncoder | None = None
    second_judge: Rewards | None = None
    split_by: Sequence[str] = ()  # columns of the prompts, in their own letter case
    wants_encoder: bool = False  # true without an encoder if that could not be downloaded


def _columns(wanted: Sequence[str], prompts: Sequence[Prompt]) -> list[str]:
    known = {name.casefold(): name for prompt in prompts for name in prompt.columns}
    wanted = [wanted] if isinstance(wanted, str) else wanted
    if missing := [name for name in wanted if name.casefold() not in known]:
        raise ValueError(
            f"split_by: the evaluation's prompts have no column {missing[0]!r}, "
            f"only {list(known.values())}"
        )
    return [known[name.casefold()] for name in wanted]


def _encoder(name: str, device: Device) -> SentenceEncoder | None:
    if name != "auto":
        return SentenceEncoder(name, device)
    try:
        return SentenceEncoder(RELEVANCE_ENCODER, device)
    except OSError:  # an offline program that never named this model must still run
        warn(
            f"relevance is not measured, since {RELEVANCE_ENCODER} could not be downloaded, so "
            "the result will not count: set relevance_encoder to its folder, or to None"
        )
        return None


def load_instruments(
    config: Reporting, judge: RewardsLike, prompts: Sequence[Prompt], device: Device
) -> Instruments:
    """Load them, and refuse now any that would fail on the evaluation's `prompts`."""
    split_by, second = _columns(config.split_by or (), prompts) if prompts else [], None
    if config.second_judge is not None and prompts:
        second = Rewards(config.second_judge, device=device)
        second.check(prompts=prompts)
    name = config.relevance_encoder
    if name is None or (name == "auto" and all(map(is_function, listed(judge)))):
        return Instruments(None, second, split_by)
    return Instruments(_encoder(str(name), device), second, split_by, wants_encoder=True)
