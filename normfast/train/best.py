"""Keeping the weights that did best on the dev prompts, among those whose guards hold."""

import warnings
from collections.abc import Sequence

from normfast.evaluation.comparison import Completions, Evaluation, complete, own_sides
from normfast.settings import EVAL_SAMPLES
from normfast.train.interrupts import uninterrupted
from normfast.train.objectives import History
from normfast.train.trainer import Trainer


def best_step(history: History) -> int | None:
    passed = [record for record in history if record.get("dev_guards_hold")]
    return int(max(passed, key=lambda record: record["dev_reward"])["step"]) if passed else None


class Selection:
    def __init__(self, trainer: Trainer, prompts: Sequence[str]) -> None:
        self._trainer, self.prompts = trainer, prompts
        self._before: Completions | None = None

    def consider(self) -> None:
        """Judge the latest step, unless that is done, and keep its weights if they are the best."""
        trainer, record = self._trainer, self._trainer.history[-1]
        if "dev_reward" in record:
            return
        trainer.tell_rewards()
        before, after = own_sides(trainer.policy, trainer.rewards)
        draws = self.prompts, EVAL_SAMPLES, trainer.settings.seed + 1, trainer.policy
        self._before = self._before or complete(before, *draws)
        summary = Evaluation(self.prompts, self._before, complete(after, *draws)).summary()
        found = {
            "dev_reward": summary["reward"]["after"]["value"],
            "dev_guards_hold": int(all(guard["holds"] for guard in summary["guards"])),
        }
        kept, masters = trainer.best, trainer.weights.masters
        if best_step([*trainer.history[:-1], record | found]) == record["step"]:
            kept = {name: master.detach().to("cpu", copy=True) for name, master in masters.items()}
        with uninterrupted():
            trainer.best = kept
            record |= found

    def take_best(self) -> int:
        """Give the policy those weights, and return their step."""
        trainer = self._trainer
        if (step := best_step(trainer.history)) is not None:
            trainer.weights.load(trainer.best)
        elif trainer.processes.is_main:
            message = "no checkpoint held every guard on the dev prompts, so the last is kept"
            warnings.warn(message, stacklevel=2)
        return step or len(trainer.history)
