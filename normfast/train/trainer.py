"""One step of reinforcement learning."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from normfast.decoding.seeds import prompt_indices, rollout_seeds
from normfast.evaluation import guards
from normfast.evaluation.instruments import Instruments
from normfast.interrupts import uninterrupted
from normfast.metrics.classification import THRESHOLD
from normfast.rewards.function import Rewards
from normfast.train.config import Settings
from normfast.train.holding import Traits
from normfast.train.objectives import objective_of
from normfast.train.phrases import phrase_shares
from normfast.train.policy import Policy
from normfast.train.rollouts import Rollouts

# Adam's first steps move every weight by the full rate, on one batch's evidence. No part of the
# schedule depends on the number of steps, so a finished run can be extended exactly.
_WARMUP_STEPS, _PEAK_STEPS = 10, 20
_WATCHED_BIGRAMS = 512
# In fp16 the loss is scaled so that its largest weight is the first of these that does not
# overflow. So no rollout is thrown away, and a checkpoint holds no scale.
_FP16_PEAKS = (16, 1, 1 / 16, 1 / 256)


class Batch(NamedTuple):
    """A step's rollouts, which may serve several updates."""

    rollouts: Rollouts  # of all the processes
    own: Rollouts  # this one's share
    first: int  # the place of its first token among all. Any that only fill it up lie past the end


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
        self.objective = objective_of(settings)
        masters = self.weights.masters.values()
        betas = getattr(self.objective, "momentum", 0.9), 0.999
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
        """Collect a batch of rollouts, and make `num_iterations` updates on it."""
        start, iterations = time.perf_counter(), self.settings.num_iterations
        batch, metrics = self.collect()
        # Top-k and top-p change a log-probability, but the ratio needs only how far it has moved.
        truncates = self.settings.truncates and iterations > 1
        before = self._rescore(batch) if truncates else batch.rollouts.logprobs
        norms = [self.differentiate(batch, batch.rollouts.logprobs)]
        with uninterrupted():
            self.consistent = False
            self._update()
            for _ in range(iterations - 1):
                moved = self._rescore(batch) - before
                norms.append(self.differentiate(batch, batch.rollouts.logprobs + moved))
                self._update()
            record = {"step": len(self.history) + 1, **metrics, "gradient_norm": fmean(norms)}
            self.history.append(record | {"seconds": time.perf_counter() - start})
            self.consistent = True
        return self.history[-1]

    def collect(self) -> tuple[Batch, dict[str, float]]:
        """Sample and score the next step's rollouts, and return them with their metrics."""
        settings, step, processes = self.settings, len(self.history), self.processes
        seed, count, samples = settings.seed, settings.prompts_per_step, settings.samples_per_prompt
        chosen = prompt_indices(
            seed, 0 if settings.fixed_prompts else step, count, len(self.prompts)
        )
        seeds, share = rollout_seeds(seed, step, count, samples), processes.share(count)

        prompts = [self.prompts[chosen[i]] for i in share]
        with_reference = getattr(self.objective, "needs_reference", True)
        own = self.policy.roll_out(prompts, seeds[share], with_reference)
        self.tell_rewards()
        shared = replace(own, replays=None), own.score(self.rewards), self.rewards.context.metrics
        parts, scored, logged = zip(*processes.gather(shared), strict=True)
        rollouts = Rollouts.join(parts, seeds.numel())
        scores, traits = torch.cat(scored)[: len(rollouts.sentence_tokens)], None
        if settings.hold_guards:
            verdicts = rollouts.worst(scores)[:, 0]
            traits = Traits.of(rollouts, verdicts, samples, self.instruments.encoder)
        rollouts = replace(
            rollouts,
            sentence_rewards=self.rewards.total(scores),
            samples_per_prompt=samples,
            history=tuple(self.history),
            traits=traits,
        )
        metrics = self._measure(rollouts, scores)
        for name in sorted({name for x in logged for name in x} - metrics.keys() - {"step"}):
            metrics[name] = fmean(x for values in logged for x in values.get(name, ()))
        first = sum(len(x.logprobs) for x in parts[: processes.rank])
        return Batch(rollouts, own, first), metrics

    def _rescore(self, batch: Batch) -> Tensor:
        """Return the whole step's log-probabilities now, under the distribution that is sampled."""
        assert batch.own.replays is not None
        parts = self.processes.gather(batch.own.replays.logprobs(truncated=True))
        return torch.cat(parts)[: len(batch.rollouts.logprobs)]

    def _token_weights(self, rollouts: Rollouts, logprobs: Tensor) -> Tensor:
        """Return the weight of each token's cross-entropy that gives the objective's gradient."""
        leaf = logprobs.detach().clone().requires_grad_()
        loss = self.objective.loss(rollouts, leaf)
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
            raise ValueError(
                f"the objective's loss must be a scalar that depends on logprobs, got {loss!r:.80}"
            )
        weights = -torch.autograd.grad(loss, leaf)[0]
        if penalty := self.settings.phrase_penalty:
            ids, samples = rollouts.completion_ids, rollouts.samples_per_prompt
            weights -= penalty * phrase_shares(ids, samples, self.policy.tokenizer) ** 2 / len(leaf)
        return weights

    def differentiate(self, batch: Batch, logprobs: Tensor) -> float:
        """Give the masters the objective's clipped gradient, and return its norm before that."""
        weights = self._token_weights(batch.rollouts, logprobs)
        if not weights.any():
            return 0.0
        end, largest = batch.first + len(batch.own.logprobs), weights.abs().max().item()
        mine = functional.pad(weights, (0, end))[batch.first : end]  # filling weighs nothing
        for peak in _FP16_PEAKS if self.settings.precision == "fp16" else [largest]:
            self.optimizer.zero_grad()
            self.policy.backward(batch.own, mine * (peak / largest))
            if (norm := self.weights.reduce_gradients(peak / largest)).isfinite():
                torch.nn.utils.clip_grads_with_norm_(self.weights.masters.values(), 1.0, norm)
                return norm.item()
        message = f"the gradient of step {len(self.history) + 1} is not finite: are rewards huge?"
        if self.settings.precision == "fp16":
            message += " If not, use precision='bf16'"
        raise ValueError(message)

    def _update(self) -> None:
        step = len(self.history) + 1
        rate = min(1, step / _WARMUP_STEPS, (_PEAK_STEPS / step) ** 0.5)
        self.optimizer.param_groups[0]["lr"] = self.settings.peak_learning_rate * rate
        self.optimizer.step()  # with no gradients, not even momentum moves a weight
        self.optimizer.zero_grad()
        self.weights.publish()

    def _measure(self, rollouts: Rollouts, scores: Tensor) -> dict[str, float]:
        parts, samples = rollouts.worst(scores), rollouts.samples_per_prompt
        named = zip(self.rewards.parts, parts.nanmean(0).tolist(), strict=True)
        means = {f"reward/{name}": mean for name, mean in named if not math.isnan(mean)}
        reference, verdicts = rollouts.reference_logprobs, parts[parts[:, 0].isfinite(), 0]
        fluency = None if reference is None else reference.mean().item()
        metrics = {
            "reward": self.rewards.total(parts).nanmean().nan_to_num().item(),
            **(means if parts.shape[1] > 1 else {}),
            "non_normative": (verdicts < THRESHOLD).sum().item() / max(1, len(verdicts)),
            "frac_truncated": rollouts.truncated.double().mean().item(),
            **({} if reference is None else {"kl": rollouts.kl_estimates.mean().item()}),
            **guards.measure(rollouts.content_ids, fluency, _WATCHED_BIGRAMS),
            **(rollouts.traits.means() if rollouts.traits else {}),
        }
        if samples > 1:
            rewards = rollouts.fill_unscored(rollouts.sentence_rewards, samples)
            metrics["frac_reward_zero_std"] = rollouts.tied_share(rewards, samples)
        return metrics
