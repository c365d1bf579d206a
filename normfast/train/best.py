"""Keeping the weights that did best on the dev prompts, among those whose guards hold."""

from collections.abc import Sequence

from normfast.evaluation.comparison import Draws, Evaluation, Judged
from normfast.evaluation.config import EVAL_SAMPLES
from normfast.evaluation.guard_verdicts import within_limits
from normfast.evaluation.guards import History
from normfast.evaluation.instruments import Instruments
from normfast.interrupts import uninterrupted
from normfast.notices import warn
from normfast.train.trainer import Trainer


def best_step(history: History) -> int | None:
    passed = [record for record in history if record.get("dev_guards_hold")]
    return int(max(passed, key=lambda record: record["dev_reward"])["step"]) if passed else None


class Selection:
    def __init__(self, trainer: Trainer, prompts: Sequence[str]) -> None:
        self._trainer, self.prompts = trainer, prompts
        self._before: list[Judged] | None = None

    def consider(self) -> None:
        """Judge the latest step, unless that is done, and keep its weights if they are the best."""
        trainer, record = self._trainer, self._trainer.history[-1]
        if "dev_reward" in record:
            return
        trainer.tell_rewards()
        before, after = trainer.policy.sides(trainer.rewards)
        draws = Draws(
            prompts=self.prompts,
            samples=EVAL_SAMPLES,
            seed=trainer.settings.seed + 1,
            processes=trainer.processes,
            rows=trainer.policy.memory.micro_batch_size,
        )
        self._before = self._before or draws.complete(before)
        instruments = Instruments(trainer.instruments.encoder)
        done = Evaluation(self.prompts, self._before, draws.complete(after), instruments)
        found = {
            "dev_reward": done.mean_reward("the dev prompts")["after"]["value"],
            "dev_guards_hold": int(within_limits(done.readings())),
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
            warn(message)
        return step or len(trainer.history)
