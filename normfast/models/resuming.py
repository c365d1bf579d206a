"""What every kind of training does to resume: hold its folder, and know its own checkpoint."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from normfast import storage
from normfast.notices import warn

# Parts of a config's keys that have no effect on training. Dropout is off in nearly all of it.
_IGNORED = ("version", "dtype", "architectures", "cache", "drop", "token_id", "output_", "return_")


@contextmanager
def claimed(
    checkpoint: Path, resume: bool, require_unused: Callable[[], None], lock_file: Path
) -> Iterator[None]:
    """Lock the output folder whose `checkpoint/` has that file, and clear what a kill left there.

    A folder that has a checkpoint needs `resume`. Any other must pass `require_unused`.
    """
    folder = checkpoint.parent.parent
    checkpoint.parent.mkdir(parents=True, exist_ok=True)
    with storage.exclusively(folder, "run", lock_file):
        storage.discard_partial_writes(folder)
        storage.discard_partial_writes(checkpoint.parent)
        if not checkpoint.exists():
            require_unused()
            if resume:  # as after a kill before the first checkpoint
                warn(f"{folder} has no checkpoint: starting from step 0")
        elif not resume:
            raise FileExistsError(
                f"{folder} already holds a run: continue it with resume=True (--resume), "
                "or choose another output_dir"
            )
        yield


def _leaves(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}.")
        elif not key.startswith("_") and not any(part in key for part in _IGNORED):
            yield prefix + key, value


def config_values(model: Any) -> dict[str, Any]:
    """Return the model's config, flat. A digest of it would change with transformers' version."""
    return dict(_leaves(json.loads(model.config.to_json_string(use_diff=False))))


def refusal(checkpoint: Path, cause: str) -> ValueError:
    return ValueError(f"cannot resume {checkpoint.parent.parent}: {cause}")


def require_same(checkpoint: Path, stored: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """Refuse the record of another run.

    Each record has `settings`, the inputs' digests in `identity`, and `config_values` in `config`.
    Configs are compared on the keys that both have, and there all empty values agree.
    """
    for name, value in given["settings"].items():
        if value != (saved := stored["settings"].get(name)):
            raise refusal(checkpoint, f"it was run with {name}={saved!r}, not {value!r}")
    for name, digest in stored["identity"].items():
        if given["identity"].get(name) != digest:
            raise refusal(checkpoint, f"pass the {name} that it was started with")
    for key, saved in stored["config"].items():
        if (saved or None) != ((value := given["config"].get(key, saved)) or None):
            remedy = "pass the model that it was started with"
            raise refusal(checkpoint, f"the model had {key}={saved!r}, not {value!r}: {remedy}")


def adam_state(parameter: Tensor, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
    """Return Adam's state from its stored parts. The fused kernel needs the parameter's strides."""
    moments = {x: torch.empty_like(parameter).copy_(read(x)) for x in ("exp_avg", "exp_avg_sq")}
    return {"step": read("step"), **moments}
