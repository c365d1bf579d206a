"""Calling rewards as TRL does, and checking what they return."""

import asyncio
import copy
import functools
import inspect
import itertools
import math
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerState

from normfast.data.prompts import Prompt
from normfast.devices import Device
from normfast.rewards.classifier import ClassifierReward
from normfast.rewards.load import RewardLike, load_reward

RewardsLike = RewardLike | Sequence[RewardLike] | Mapping[str, RewardLike]
Replies = Sequence[Mapping[str, Any] | None]  # each completion's message, if it was parsed

_OWN = ("prompts", "completions", "completion_ids")  # no column may take their place


class RewardContext:
    """What TRL's trainers give a reward besides the data: their state, and two ways to log."""

    NAMES = ("trainer_state", "log_metric", "log_extra")

    def __init__(self, trainer_state: Any = None) -> None:
        self.trainer_state = TrainerState() if trainer_state is None else trainer_state
        self.metrics: dict[str, list[float]] = defaultdict(list)
        self.extras: dict[str, list[Any]] = {}

    def log_metric(self, name: str, value: float) -> None:
        if math.isfinite(value):
            self.metrics[str(name)].append(float(value))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        self.extras[str(column)] = list(values)


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Return the one loop that serves every call, since a reward's client may be bound to it.

    It has its own thread, because a notebook is already running a loop in the main one.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="normfast-rewards", daemon=True).start()
    return loop


def _awaited(results: list[Any]) -> list[Any]:
    """Return `results` with those of async functions awaited, all at the same time."""
    if not (pending := [x for x in results if inspect.isawaitable(x)]):
        return results

    async def gather() -> list[Any]:
        return await asyncio.gather(*pending)

    future = asyncio.run_coroutine_threadsafe(gather(), _event_loop())
    try:
        values = iter(future.result())
    finally:
        future.cancel()  # after Ctrl-C
    return [next(values) if inspect.isawaitable(x) else x for x in results]


class Reward:
    def __init__(self, reward: RewardLike, device: Device = None) -> None:
        self.function = named = load_reward(reward, device=device)
        while isinstance(named, functools.partial) and not hasattr(named, "__name__"):
            named = named.func
        self.name: str = getattr(named, "__name__", type(named).__name__)
        self._parameters = inspect.signature(self.function).parameters
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in self._parameters.values())

    def _argument(self, column: str) -> str:
        """Return the parameter that a column matches, in any letter case."""
        return next((x for x in self._parameters if x.casefold() == column.casefold()), column)

    def check(self, prompts: Sequence[Prompt], name: str) -> None:
        """Refuse now the prompts that lack a column which the function needs."""
        given = {*_OWN, *RewardContext.NAMES}
        given |= {self._argument(column) for x in prompts for column in x.columns}
        for p in self._parameters.values() if prompts else ():
            named = p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
            if named and p.default is p.empty and p.name not in given:
                raise ValueError(
                    f"reward {self.name} needs {p.name!r}, which is no column of {name}"
                )

    def _message(self, answer: str, parsed: Mapping[str, Any] | None) -> Mapping[str, Any]:
        """Return a reply as TRL gives it, or for a classifier its answer, with no more to parse."""
        if isinstance(self.function, ClassifierReward):
            return {"role": "assistant", "content": answer, "reasoning_content": ""}
        return parsed or {"role": "assistant", "content": answer}

    def start(
        self,
        prompts: Sequence[str],
        completions: list[str],
        ids: list[list[int]],
        context: RewardContext,
        replies: Replies | None = None,
    ) -> Any:
        """Call the function, on copies that it may change. An async one returns an awaitable."""
        rows = list(map(Prompt.of, prompts))
        names = {name for row in rows for name in row.columns}
        data: dict[str, list[Any]] = {
            self._argument(name): [x.columns.get(name) for x in rows] for name in sorted(names)
        }
        data["completion_ids"] = ids
        data["prompts"] = [row.messages or str(row) for row in rows]
        data["completions"] = [
            [self._message(text, parsed)] if row.messages else text
            for row, text, parsed in zip(
                rows, completions, replies or [None] * len(rows), strict=True
            )
        ]
        wanted = {"prompts", "completions", *self._parameters}
        wanted |= {*data, *context.NAMES} if self._takes_any else set()
        arguments = {name: getattr(context, name) for name in context.NAMES if name in wanted}
        arguments |= {k: list(map(copy.deepcopy, v)) for k, v in data.items() if k in wanted}
        return self.function(**arguments)

    def checked(self, result: Any, completions: list[str]) -> Tensor:
        """Return the function's result as fp64 [R], with NaN only where it gave None."""
        try:
            values = result if hasattr(result, "dtype") and result.dtype != object else list(result)
            absent = [x is None for x in values]
            if any(absent):
                values = [math.nan if x is None else x for x in values]
            rewards = torch.as_tensor(values, dtype=torch.float64, device="cpu").detach().clone()
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(
                f"reward {self.name} must return numbers, got {result!r:.80}"
            ) from error
        if rewards.shape != (len(completions),):
            raise ValueError(
                f"reward {self.name} must return one number for each of {len(completions)} "
                f"completions, got shape {list(rewards.shape)}"
            )
        for value, is_absent, text in zip(rewards.tolist(), absent, completions, strict=True):
            if not (is_absent or math.isfinite(value)):
                raise ValueError(
                    f"reward {self.name} returned {value} for {text!r:.80}; rewards must be "
                    "finite, not NaN or inf. Return None where a reward does not apply"
                )
        return rewards

    def __call__(
        self, prompts: Sequence[str], completions: list[str], ids: list[list[int]]
    ) -> Tensor:
        """Return fp64 [R], with 0 where the reward does not apply."""
        (result,) = _awaited([self.start(prompts, completions, ids, RewardContext())])
        return self.checked(result, completions).nan_to_num()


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
        names = map(str, rewards) if isinstance(rewards, Mapping) else [x.name for x in parts]
        self.parts: dict[str, Reward] = {}
        for part, name in zip(parts, names, strict=True):
            spellings = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(2)))
            part.name = next(x for x in spellings if x not in self.parts)
            self.parts[part.name] = part
        self.weights = torch.tensor(weights, dtype=torch.float64)
        terms = zip(weights, self.parts, strict=True)
        self.name = " + ".join(name if x == 1 else f"{x:g} × {name}" for x, name in terms)
        self.trainer_state = TrainerState()
        self.context = RewardContext()  # of the latest call

    def check(self, **sets: Sequence[Prompt]) -> None:
        for (name, prompts), part in itertools.product(sets.items(), self.parts.values()):
            part.check(prompts, name)

    def __call__(
        self,
        prompts: Sequence[str],
        completions: list[str],
        ids: list[list[int]],
        replies: Replies | None = None,
    ) -> Tensor:
        """Return fp64 [R, K], unweighted, with NaN where a reward does not apply."""
        self.context, parts = RewardContext(self.trainer_state), self.parts.values()
        results = _awaited(
            [part.start(prompts, completions, ids, self.context, replies) for part in parts]
        )
        pairs = zip(parts, results, strict=True)
        return torch.stack([part.checked(result, completions) for part, result in pairs], 1)

    def total(self, scores: Tensor) -> Tensor:
        """Weigh and sum the [R, K] rewards that apply. A row to which none applies is NaN."""
        return (scores.nan_to_num() @ self.weights).masked_fill(scores.isnan().all(1), math.nan)
