"""The steps of a run, with its checkpoints, from wherever it stopped."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from normfast.evaluation import guards
from normfast.interrupts import uninterrupted
from normfast.notices import warn
from normfast.report import progress as bars
from normfast.train.best import Selection
from normfast.train.checkpoint import Checkpoint
from normfast.train.config import Callback, TrainConfig
from normfast.train.run_folder import RunFolder
from normfast.train.stalling import stall_warning
from normfast.train.trainer import Trainer


def fit(
    trainer: Trainer,
    checkpoint: Checkpoint,
    folder: RunFolder,
    config: TrainConfig,
    selection: Selection | None,
    callbacks: Sequence[Callback],
) -> None:
    """Restore any checkpoint, and train up to `config.steps`. A failure saves the last step."""
    processes, steps, every = trainer.processes, config.steps, config.checkpoint_every
    watch = guards.Watch()
    stalls: set[str] = set()  # that have been warned of
    show = config.progress and processes.is_main
    trainer.rewards.trainer_state.max_steps = steps
    checkpoint.restore(steps)
    history, saved = trainer.history, len(trainer.history)

    def is_due() -> bool:
        return len(history) % every == 0 or len(history) == steps

    def announce(advance: Callback) -> None:
        folder.append_metrics(history[-1])
        advance(history[-1])
        watch(history)
        if (stall := stall_warning(history, trainer.settings)) and stall not in stalls:
            stalls.add(stall)
            warn(stall)
        for callback in callbacks:
            callback(dict(history[-1]))

    if history:
        if selection and is_due():  # the run may have stopped between the step and its judging
            selection.consider()
            checkpoint.save()
        processes.on_main(lambda: folder.write_metrics(history))
    try:
        with bars.training(saved, steps, show) as advance:
            while len(history) < steps:
                trainer.step()
                if selection and is_due():
                    selection.consider()
                # After the first step too: a folder with anything in it can then be resumed.
                if not saved or is_due():
                    checkpoint.save()
                    saved = len(history)
                processes.on_main(partial(announce, advance))
    except BaseException:  # Ctrl-C, or a failing reward. The other processes may be gone.
        intact = trainer.consistent and not trainer.weights.sharded
        with uninterrupted():
            if intact:
                trainer.weights.publish()
                trainer.weights.write_back()
        if intact and processes.is_main and len(history) > saved:
            with suppress(MemoryError, OSError):  # the first error is the one to report
                checkpoint.write(checkpoint.tensors())
        raise
    trainer.tell_rewards()
