"""Each step's metrics, to accelerate's trackers."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

Trackers = str | Sequence[Any]  # names, or accelerate's `GeneralTracker` objects

# MLflow refuses most punctuation and paths such as "a//b". Its file store and DVCLive take a slash
# for a folder, so that "reward" cannot be beside "reward/norms". Comet keeps 100 characters.
_NEED_PLAIN_NAMES = ("mlflow", "dvclive", "comet_ml")
_NAME_LENGTH = 90


def find_trackers(wanted: Trackers | None) -> list[Any]:
    """Return each name's class, and refuse one that accelerate would silently pass over."""
    listed = list(wanted) if isinstance(wanted, list | tuple) else [wanted]
    if not (listed := [x for x in listed if x and x != "none"]):
        return []
    from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers
    from accelerate.utils import LoggerType

    installed, found = list(map(str, get_available_trackers())), []
    for tracker in listed:
        if not isinstance(tracker, str | LoggerType):
            found.append(tracker)
        elif (name := str(tracker)) == "all":
            found += [LOGGER_TYPE_TO_CLASS[x] for x in installed]
        elif name not in LOGGER_TYPE_TO_CLASS:
            choices = [*LOGGER_TYPE_TO_CLASS, "all", "none"]
            raise ValueError(f"report_to must be among {choices}, got {name!r}")
        elif name in LoggerType and name not in installed:  # a registered one needs no package
            raise ValueError(f"report_to={name!r} needs that package: pip install {name}")
        else:
            found.append(LOGGER_TYPE_TO_CLASS[name])
    return list({id(x): x for x in found}.values())


class _PlainNames(dict[str, str]):
    """Gives each metric a short name of its own, made of letters, digits and underscores."""

    def __missing__(self, name: str) -> str:
        plain = re.sub(r"\W+", "_", name)[:_NAME_LENGTH] or "_"
        spellings = itertools.chain([plain], (f"{plain}_{n}" for n in itertools.count(2)))
        self[name] = next(x for x in spellings if x not in self.values())
        return self[name]


@contextmanager
def tracking(
    trackers: Sequence[Any], folder: Path, config: Mapping[str, Any], device: torch.device
) -> Iterator[list[Callable[[Mapping[str, float]], None]]]:
    """Yield a callback for each of the results of `find_trackers`."""

    flat = {name: str(x) if isinstance(x, list) else x for name, x in config.items()}

    def start(tracker: Any) -> Callable[[Mapping[str, float]], None]:
        from accelerate import PartialState

        PartialState(cpu=device.type == "cpu")  # trackers log through it
        if isinstance(tracker, type):
            needs_folder = tracker.requires_logging_directory  # type: ignore[attr-defined]
            tracker = tracker("normfast", folder) if needs_folder else tracker("normfast")
        tracker.start()
        stack.callback(tracker.finish)
        tracker.store_init_configuration(flat)
        rename = _PlainNames().__getitem__ if tracker.name in _NEED_PLAIN_NAMES else str
        return lambda record: tracker.log(
            {rename(name): value for name, value in record.items()}, step=record["step"]
        )

    with ExitStack() as stack:
        yield list(map(start, trackers))
