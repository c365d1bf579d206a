"""Each step's metrics, to accelerate's trackers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

Trackers = str | Sequence[Any]  # names, or accelerate's `GeneralTracker` objects


def find_trackers(wanted: Trackers | None) -> list[Any]:
    """Return each name's class, and refuse one that accelerate would silently pass over."""
    if not wanted:
        return []
    from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

    listed = [wanted] if isinstance(wanted, str) else wanted
    for name in (x for x in listed if isinstance(x, str)):
        if name not in LOGGER_TYPE_TO_CLASS:
            raise ValueError(f"report_to must be among {list(LOGGER_TYPE_TO_CLASS)}, got {name!r}")
        if name not in map(str, get_available_trackers()):
            raise ValueError(f"report_to={name!r} needs that package: pip install {name}")
    return [LOGGER_TYPE_TO_CLASS[x] if isinstance(x, str) else x for x in listed]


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
        return lambda record: tracker.log(dict(record), step=record["step"])

    with ExitStack() as stack:
        yield list(map(start, trackers))
