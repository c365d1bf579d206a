"""Calling a reward, and checking what it returns."""

import inspect
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from normfast.devices import Device
from normfast.rewards.classifier import ClassifierReward

RewardLike = str | os.PathLike[str] | Callable[..., Any]


class Reward:
    def __init__(self, reward: RewardLike, device: Device = None) -> None:
        if isinstance(reward, str | os.PathLike):
            reward = ClassifierReward(reward, device=device)
        if not callable(reward):
            raise TypeError(f"reward must be 'norms', a classifier or a function, got {reward!r}")
        self._function = reward
        self.name: str = getattr(reward, "__name__", type(reward).__name__)
        parameters = inspect.signature(reward).parameters
        self._takes_ids = "completion_ids" in parameters or any(
            parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()
        )

    def __call__(self, prompts: list[str], completions: list[str], ids: list[list[int]]) -> Tensor:
        """fp64 [R], all finite. The function gets copies, and may do as it likes with them."""
        extra = {"completion_ids": [list(row) for row in ids]} if self._takes_ids else {}
        result = self._function(prompts=list(prompts), completions=list(completions), **extra)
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
