"""From what a user gives as a reward to a function that scores completions."""

import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from transformers import PreTrainedModel

from normfast.devices import Device
from normfast.models.adapters import unwrapped
from normfast.models.internals import uncompiled
from normfast.models.load import load_config
from normfast.rewards.classifier import ClassifierReward, is_multi_label, load_placed
from normfast.rewards.reward_model import RewardModel
from normfast.rewards.store import BUILT_IN, read_record

RewardLike = str | os.PathLike[str] | Callable[..., Any]

_FUNCTION = re.compile(r"(?P<source>.+\.py|[\w.]+):(?P<name>\w+)")


def _is_name(reward: object) -> bool:
    return isinstance(reward, str | os.PathLike)


def _function_reference(reward: Any) -> re.Match[str] | None:
    if not _is_name(reward) or Path(reward).is_dir():
        return None
    return _FUNCTION.fullmatch(os.fspath(reward))


def _loaded_model(reward: Any) -> Any:
    """Return `reward` without any `torch.compile` wrapper if it is a model, and otherwise None."""
    model = uncompiled(reward)
    return model if isinstance(unwrapped(model), PreTrainedModel) else None


def is_function(reward: RewardLike) -> bool:
    """Whether a reward is the user's own code, and not a model."""
    if _is_name(reward):
        return bool(_function_reference(reward))
    return not isinstance(reward, ClassifierReward | RewardModel) and _loaded_model(reward) is None


def _import_file(path: Path) -> ModuleType:
    """Import a file once. As a script could, it may import the files beside it."""
    if not path.is_file():
        raise FileNotFoundError(f"reward: there is no file {path}")
    name = "_normfast_reward" + re.sub(r"\W", "_", str(path := path.resolve()))
    if name not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        sys.path.append(str(path.parent))
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _import_function(source: str, name: str) -> Callable[..., Any]:
    try:
        is_file = source.endswith(".py")
        module = _import_file(Path(source)) if is_file else importlib.import_module(source)
    except (ImportError, SyntaxError) as error:
        raise ValueError(f"reward: could not import {source}: {error}") from error
    if not callable(function := getattr(module, name, None)):
        found = [x for x, value in vars(module).items() if callable(value) and x[0] != "_"]
        raise ValueError(f"reward: {source} has no function {name!r}, only {found!r:.200}")
    return function  # type: ignore[no-any-return]


def load_reward(
    reward: Any,
    good_label: str | None = None,
    bad_labels: Sequence[str] | None = None,
    *,
    device: Device = None,
    dtype: str = "float32",
) -> Callable[..., Any]:
    """Return the callable that a `RewardLike` stands for. The options apply to a named model."""
    if reference := _function_reference(reward):
        if good_label or bad_labels:
            raise ValueError(f"{reward} is a function, so it has no labels")
        return _import_function(reference["source"], reference["name"])
    if _is_name(reward):
        name = os.fspath(reward)
        if not (good_label or bad_labels or read_record(name) or name in BUILT_IN):
            config = load_config(name)
            if config.num_labels == 1 and not is_multi_label(config):
                return RewardModel(*load_placed(name, dtype, device))
        return ClassifierReward(name, good_label, bad_labels=bad_labels, device=device, dtype=dtype)
    if (model := _loaded_model(reward)) is not None:
        return RewardModel(model)
    if not callable(reward):
        raise TypeError(f"reward must be 'norms', a classifier or a function, got {reward!r}")
    return reward  # type: ignore[no-any-return]
