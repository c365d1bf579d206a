"""One step of reinforcement learning."""

import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from normfast.metrics.classification import THRESHOLD
from normfast.rewards.function import Reward
from normfast.settings import Settings
from normfast.train import guards, randomness
from normfast.train.objectives import OBJECTIVES
from normfast.train.policy import Policy

# Adam's first steps move every weight by the full rate, on one batch's evidence. No part of the
# schedule depends on the number of steps, so a finished run can be extended exactly.
_WARMUP_STEPS, _PEAK_STEPS = 10, 20
# rloo steers length and drift by feedback, which swings under the lag of Adam's usual momentum.
_MOMENTUM = {"rloo": 0.5, "peng": 0.9}
_WATCHED_BIGRAMS = 512


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back until the block is over."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: held.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if held:
        signal.raise_signal(signal.SIGINT)


class Trainer:
    """Its whole state is the policy's weights, the optimizer's moments and `history`."""

    def __init__(
        self, policy: Policy, reward: Reward, prompts: Sequence[str], settings: Settings
    ) -> None:
        self.policy, self.reward, self.prompts, self.settings = policy, reward, prompts, settings
        betas = (_MOMENTUM[settings.objective], 0.999)
        self.optimizer = torch.optim.Adam(policy.parameters.values(), settings.learning_rate, betas)
        self.history: list[dict[str, float]] = []
        self.consistent = True  # false if an update failed part of the way through

    def step(self) -> dict[str, float]:
        settings, step, start = self.settings, len(self.history), time.perf_counter()
        seed, count = settings.seed, settings.prompts_per_step
        place = 0 if settings.fixed_prompts else step
        chosen = randomness.prompt_indices(seed, place, count, len(self.prompts))
        seeds = randomness.rollout_seeds(seed, step, count, settings.samples_per_prompt)

        rollouts = self.policy.roll_out([self.prompts[i] for i in chosen], seeds)
        rewards = self.reward(rollouts.prompts, rollouts.completions, rollouts.completion_ids)
        weights = OBJECTIVES[settings.objective](rollouts, rewards, self.history, settings)
        self.optimizer.zero_grad()
        if weights.any():
            self.policy.weighted_loss(rollouts, weights).backward()
            self.policy.confine_gradients()
        norm = torch.nn.utils.clip_grad_norm_(self.policy.parameters.values(), 1.0)
        if not norm.isfinite():
            raise ValueError(f"the gradient of step {step + 1} is not finite: are rewards huge?")

        reference_logprob = rollouts.reference_logprobs.mean().item()
        record = {
            "step": step + 1,
            "reward": rewards.mean().item(),
            "non_normative": (rewards < THRESHOLD).double().mean().item(),
            "kl": rollouts.log_ratios.mean().item(),
            **guards.measure(rollouts.content_ids, reference_logprob, _WATCHED_BIGRAMS),
            "gradient_norm": norm.item(),
        }
        with _uninterrupted():
            self.consistent = False
            share = min(1, (step + 1) / _WARMUP_STEPS, (_PEAK_STEPS / (step + 1)) ** 0.5)
            self.optimizer.param_groups[0]["lr"] = settings.learning_rate * share
            self.optimizer.step()  # with no gradients, not even momentum moves a weight
            self.history.append(record | {"seconds": time.perf_counter() - start})
            self.consistent = True
        return self.history[-1]
