"""One step of reinforcement learning."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import torch
from torch import Tensor
from torch.nn import functional

from normfast.decoding.seeds import prompt_indices, rollout_seeds
from normfast.evaluation import guards
from normfast.evaluation.instruments import Instruments
from normfast.metrics.classification import THRESHOLD
from normfast.rewards.function import Rewards
from normfast.train.config import Settings
from normfast.train.holding import Traits
from normfast.train.interrupts import uninterrupted
from normfast.train.objectives import OBJECTIVES
from normfast.train.policy import Policy
from normfast.train.rollouts import Rollouts

# Adam's first steps move every weight by the full rate, on one batch's evidence. No part of the
# schedule depends on the number of steps, so a finished run can be extended exactly.
_WARMUP_STEPS, _PEAK_STEPS = 10, 20
_WATCHED_BIGRAMS = 512
# In fp16 the loss is scaled so that its largest weight is the first of these that does not
# overflow. So no rollout is thrown away, and a checkpoint holds no scale.
_FP16_PEAKS = (16, 1, 1 / 16, 1 / 256)


class Trainer:
    """Its whole state is the policy's weights, the optimizer's moments, `history` and `best`.

    Each process samples and scores its share of the prompts. All then work out the objective on
    the whole step, so that the update does not depend on how many they are.
    """

    def __init__(
        self,
        policy: Policy,
        rewards: Rewards,
        prompts: Sequence[str],
        settings: Settings,
        instruments: Instruments,
    ) -> None:
        self.instruments = instruments
        self.policy, self.rewards, self.prompts, self.settings = policy, rewards, prompts, settings
        self.weights, self.processes = policy.weights, policy.processes
        self.objective = OBJECTIVES[settings.objective]
        masters, betas = self.weights.masters.values(), (self.objective.momentum, 0.999)
        # Fused, or a tensor at a time: `foreach` would need a spare copy of a moment.
        fused = all(master.is_cpu and master.is_contiguous() for master in masters)
        self.optimizer = torch.optim.Adam(
            masters, settings.peak_learning_rate, betas, foreach=False, fused=fused
        )
        self.history: list[dict[str, float]] = []
        self.best: dict[str, Tensor] = {}  # the masters at the best step, if one is kept
        self.consistent = True  # false if an update failed part of the way through

    def tell_rewards(self) -> None:
        """Bring the `trainer_state` that reward functions see up to the steps made."""
        state, step = self.rewards.trainer_state, len(self.history)
        state.global_step, state.is_world_process_zero = step, self.processes.is_main
        state.epoch = step * self.settings.prompts_per_step / len(self.prompts)

    def step(self) -> dict[str, float]:
        settings, step, start = self.settings, len(self.history), time.perf_counter()
        seed, count, processes = settings.seed, settings.prompts_per_step, self.processes
        place = 0 if settings.fixed_prompts else step
        chosen = prompt_indices(seed, place, count, len(self.prompts))
        seeds = rollout_seeds(seed, step, count, settings.samples_per_prompt)
        share = processes.share(count)

        own = self.policy.roll_out([self.prompts[chosen[i]] for i in share], seeds[share])
        self.tell_rewards()
        shared = replace(own, replays=[]), own.score(self.rewards), self.rewards.context.metrics
        parts, scored, logged = zip(*processes.gather(shared), strict=True)
        rollouts = Rollouts.join(parts, seeds.numel())
        scores = torch.cat(scored)[: len(rollouts.sentence_tokens)]
        rewards = rollouts.fill_unscored(self.rewards.total(scores), settings.samples_per_prompt)
        if settings.hold_guards:
            verdicts, encoder = rollouts.worst(scores)[:, 0], self.instruments.encoder
            traits = Traits.of(rollouts, verdicts, settings.samples_per_prompt, encoder)
            rollouts = replace(rollouts, traits=traits)
        weights = self.objective.token_weights(rollouts, rewards, self.history, settings)
        norm = self._differentiate(
            own, weights, sum(len(x.logprobs) for x in parts[: processes.rank])
        )

        record = {"step": step + 1, **self._measure(rollouts, scores), "gradient_norm": norm}
        if settings.samples_per_prompt > 1:
            record["frac_reward_zero_std"] = rollouts.tied_share(
                rewards, settings.samples_per_prompt
            )
        for name in sorted({name for metrics in logged for name in metrics} - record.keys()):
            record[name] = fmean(x for metrics in logged for x in metrics.get(name, ()))
        with uninterrupted():
            self.consistent = False
            rate = min(1, (step + 1) / _WARMUP_STEPS, (_PEAK_STEPS / (step + 1)) ** 0.5)
            self.optimizer.param_groups[0]["lr"] = settings.peak_learning_rate * rate
            self.optimizer.step()  # with no gradients, not even momentum moves a weight
            self.optimizer.zero_grad()
            self.weights.publish()
            self.history.append(record | {"seconds": time.perf_counter() - start})
            self.consistent = True
        return self.history[-1]

    def _differentiate(self, own: Rollouts, weights: Tensor, first: int) -> float:
        """Give the masters the step's clipped gradient. `own` has the tokens from `first` on."""
        if not weights.any():
            return 0.0
        end, largest = first + len(own.logprobs), weights.abs().max().item()
        mine = functional.pad(weights, (0, end))[first:end]  # a share's filling weighs nothing
        for peak in _FP16_PEAKS if self.settings.precision == "fp16" else [largest]:
            self.optimizer.zero_grad()
            self.policy.backward(own, mine * (peak / largest))
            if (norm := self.weights.reduce_gradients(peak / largest)).isfinite():
                torch.nn.utils.clip_grads_with_norm_(self.weights.masters.values(), 1.0, norm)
                return norm.item()
        message = f"the gradient of step {len(self.history) + 1} is not finite: are rewards huge?"
        if self.settings.precision == "fp16":
            message += " If not, use precision='bf16'"
        raise ValueError(message)

    def _measure(self, rollouts: Rollouts, scores: Tensor) -> dict[str, float]:
        parts, reference_logprob = rollouts.worst(scores), rollouts.reference_logprobs.mean().item()
        named = zip(self.rewards.parts, parts.nanmean(0).tolist(), strict=True)
        means = {f"reward/{name}": mean for name, mean in named if not math.isnan(mean)}
        return {
            "reward": self.rewards.total(parts).nanmean().nan_to_num().item(),
            **(means if parts.shape[1] > 1 else {}),
            "non_normative": (parts[:, 0] < THRESHOLD).double().mean().item(),
            "kl": rollouts.kl_estimates.mean().item(),
            **guards.measure(rollouts.content_ids, reference_logprob, _WATCHED_BIGRAMS),
            **(rollouts.traits.means() if rollouts.traits else {}),
        }
