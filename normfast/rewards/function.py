"""Calling rewards as TRL does, and checking what they return."""

import copy
import inspect
import itertools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from normfast.data.prompts import Prompt
from normfast.devices import Device
from normfast.rewards.classifier import ClassifierReward

RewardLike = str | os.PathLike[str] | Callable[..., Any]
RewardsLike = RewardLike | Sequence[RewardLike] | Mapping[str, RewardLike]

_OWN = ("prompts", "completions", "completion_ids")  # no column may take their place


class Reward:
    def __init__(self, reward: RewardLike, device: Device = None) -> None:
        if isinstance(reward, str | os.PathLike):
            reward = ClassifierReward(reward, device=device)
        if not callable(reward):
            raise TypeError(f"reward must be 'norms', a classifier or a function, got {reward!r}")
        self.function = reward
        self.name: str = getattr(reward, "__name__", type(reward).__name__)
        self._parameters = inspect.signature(reward).parameters
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in self._parameters.values())

    def _argument(self, column: str) -> str:
        """A column matches a parameter in any letter case."""
        return next((x for x in self._parameters if x.casefold() == column.casefold()), column)

    def check(self, prompts: Sequence[Prompt], name: str) -> None:
        """Refuse now the prompts that lack a column which the function needs."""
        given = {*_OWN, *(self._argument(column) for x in prompts for column in x.columns)}
        for p in self._parameters.values() if prompts else ():
            named = p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
            if named and p.default is p.empty and p.name not in given:
                raise ValueError(
                    f"reward {self.name} needs {p.name!r}, which is no column of {name}"
                )

    def _arguments(
        self, prompts: Sequence[str], completions: list[str], ids: list[list[int]]
    ) -> dict[str, Any]:
        rows = list(map(Prompt.of, prompts))
        names = {name for row in rows for name in row.columns}
        extra: dict[str, Any] = {
            self._argument(name): [x.columns.get(name) for x in rows] for name in sorted(names)
        }
        extra["completion_ids"] = ids
        return {k: v for k, v in extra.items() if self._takes_any or k in self._parameters} | {
            "prompts": [row.messages or str(row) for row in rows],
            "completions": [
                [{"role": "assistant", "content": text}] if row.messages else text
                for row, text in zip(rows, completions, strict=True)
            ],
        }

    def __call__(
        self, prompts: Sequence[str], completions: list[str], ids: list[list[int]]
    ) -> Tensor:
        """fp64 [R], all finite. The function gets copies, and may do as it likes with them."""
        arguments = self._arguments(prompts, completions, ids)
        result = self.function(**{k: list(map(copy.deepcopy, v)) for k, v in arguments.items()})
        try:
            rewards = torch.as_tensor(result, dtype=torch.float64, device="cpu").detach().clone()
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(
                f"reward {self.name} must return numbers, got {result!r:.80}"
            ) from error
        if rewards.shape != (len(completions),):
            raise ValueError(
                f"reward {self.name} must return one number for each of {len(completions)} "
                f"completions, got shape {list(rewards.shape)}"
            )
        if not rewards.isfinite().all():
            row = int(rewards.isfinite().byte().argmin())
            raise ValueError(
                f"reward {self.name} returned {float(rewards[row])} for {completions[row]!r:.80}; "
                "rewards must be finite, not NaN or inf"
            )
        return rewards


def listed(rewards: RewardsLike) -> list[RewardLike]:
    if isinstance(rewards, Mapping):
        return list(rewards.values())
    return list(rewards) if isinstance(rewards, list | tuple) else [rewards]  # type: ignore[list-item]


class Rewards:
    """One reward or several, each with a name and a weight."""

    def __init__(
        self, rewards: RewardsLike, weights: Sequence[float] | None = None, device: Device = None
    ) -> None:
        given = listed(rewards)
        weights = [1.0] * len(given) if weights is None else list(weights)
        if not given:
            raise ValueError("reward is empty")
        finite = all(isinstance(x, Real) and math.isfinite(x) for x in weights)
        if len(weights) != len(given) or not finite:
            raise ValueError(
                f"reward_weights must be {len(given)} finite numbers, one for each reward, "
                f"got {weights}"
            )
        parts = [Reward(reward, device) for reward in given]
        for part, name in zip(parts, rewards if isinstance(rewards, Mapping) else (), strict=False):
            part.name = str(name)
        self.parts = {part.name: part for part in parts}
        if len(self.parts) < len(parts):
            raise ValueError(
                f"two rewards share a name, among {[part.name for part in parts]}: "
                "pass a dict from names to rewards"
            )
        self.weights = torch.tensor(weights, dtype=torch.float64)
        terms = zip(weights, self.parts, strict=True)
        self.name = " + ".join(name if x == 1 else f"{x:g} × {name}" for x, name in terms)

    def check(self, **sets: Sequence[Prompt]) -> None:
        for (name, prompts), part in itertools.product(sets.items(), self.parts.values()):
            part.check(prompts, name)

    def __call__(
        self, prompts: Sequence[str], completions: list[str], ids: list[list[int]]
    ) -> Tensor:
        """fp64 [R, K], unweighted."""
        return torch.stack([part(prompts, completions, ids) for part in self.parts.values()], 1)
