"""`normfast.train`: load, train, evaluate, save and report."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from normfast import pretrained
from normfast.arguments import require_integer
from normfast.data.prompts import STARTER_HELD_OUT, STARTER_TRAIN, Prompts, load_prompts
from normfast.devices import Device
from normfast.report.record import make_report, write_report
from normfast.rewards.classifier import ClassifierReward
from normfast.rewards.function import Reward, RewardLike
from normfast.settings import (
    CHECKPOINT_EVERY,
    CLASSIFIER_KL_TARGET,
    EVAL_SAMPLES,
    MODEL,
    STEPS,
    Settings,
)
from normfast.train import checkpoint, guards
from normfast.train import progress as bars
from normfast.train.evaluation import evaluate_with, own_sides
from normfast.train.policy import borrow
from normfast.train.run_folder import RunFolder, fresh_name
from normfast.train.trainer import Trainer


@dataclass(frozen=True, kw_only=True, repr=False)
class TrainResult:
    model: Any
    tokenizer: Any
    output_dir: Path
    report: dict[str, Any]  # as in report.json
    samples: list[dict[str, Any]]  # every held-out pair, as in samples.csv

    def __repr__(self) -> str:
        return f"TrainResult({str(self.output_dir)!r}: {self.report['verdict']['summary']})"


def _fit(trainer: Trainer, folder: RunFolder, steps: int, every: int, show: bool) -> None:
    saved, watch = 0, guards.Watch()
    if folder.checkpoint.exists():
        checkpoint.restore(trainer, folder.checkpoint, steps)
        folder.write_metrics(trainer.history)
        saved = len(trainer.history)
    try:
        with bars.training(saved, steps, show) as advance:
            while len(trainer.history) < steps:
                record = trainer.step()
                # After the first step too: a folder with anything in it can then be resumed.
                if not saved or len(trainer.history) % every == 0:
                    saved = len(trainer.history)
                    checkpoint.save(trainer, folder.checkpoint)
                folder.append_metrics(record)
                advance(record)
                watch(trainer.history)
    finally:  # at the end, on Ctrl-C, and when a reward fails
        if trainer.consistent and len(trainer.history) > saved:
            checkpoint.save(trainer, folder.checkpoint)


def train(
    model: Any = MODEL,
    *,
    tokenizer: Any = None,
    prompts: Prompts | None = None,
    eval_prompts: Prompts | None = None,
    prompt_column: str | None = None,
    reward: RewardLike = "norms",
    objective: str = Settings.objective,
    trainable: str = Settings.trainable,
    steps: int = STEPS,
    prompts_per_step: int = Settings.prompts_per_step,
    fixed_prompts: bool = Settings.fixed_prompts,
    samples_per_prompt: int = Settings.samples_per_prompt,
    max_new_tokens: int = Settings.max_new_tokens,
    stop: str | None = Settings.stop,
    temperature: float = Settings.temperature,
    kl_weight: float = Settings.kl_weight,
    kl_target: float | None = None,
    learning_rate: float = Settings.learning_rate,
    hold_length: bool = Settings.hold_length,
    rho: float = Settings.rho,
    seed: int = Settings.seed,
    eval_samples: int = EVAL_SAMPLES,
    output_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int = CHECKPOINT_EVERY,
    resume: bool = False,
    progress: bool = True,
    device: Device = None,
) -> TrainResult:
    """Teach a language model, by reinforcement learning, to write what `reward` prefers.

    Args:
        model: a hub name, a folder, or a loaded model, which is trained in place.
        tokenizer: needed with a loaded model.
        prompts: strings, a file or a data set; the starter prompts by default.
        eval_prompts: the same, for the evaluation; the held-out starter prompts by default.
        prompt_column: the files' column, if it is not `prompt` or `text`.
        reward: "norms", a classifier's name or folder, a `ClassifierReward`, or a function
            `reward(prompts=, completions=)` that returns a number for each completion. It also
            gets `completion_ids` if it accepts them.
        objective: "rloo", a policy gradient, or "peng", the loss of Peng et al. as printed.
        trainable: which weights learn: "last-block", or "one-head", that block's first head.
        steps: the number of updates, in all.
        prompts_per_step: prompts in each update.
        fixed_prompts: use the first update's prompts in every update, as Peng et al. do.
        samples_per_prompt: completions of each; at least 2 for "rloo".
        max_new_tokens: the longest completion.
        stop: "sentence" ends a completion with its first sentence. None ends it only at an EOS.
        temperature: of the sampler, the loss and the evaluation alike. Nothing is truncated.
        kl_weight: for "rloo", the price of a nat of log-ratio to the starting model.
        kl_target: for "rloo", the nats of drift for each token above which that price rises.
            0 keeps it fixed. By default 0.06 with a classifier, and 0 with a function.
        learning_rate: Adam's peak rate, from step 10 to step 20.
        hold_length: for "rloo", take the gain from brevity out of the advantages.
        rho: for "peng", the weight of the penalty.
        seed: fixes the order of the prompts and every sample.
        eval_samples: completions of each held-out prompt, from each model; 0 skips the evaluation.
        output_dir: a folder that holds no other run; a new one under `runs/` by default.
        checkpoint_every: steps between checkpoints. Ctrl-C or an error also writes one.
        resume: continue the run in `output_dir`, to the weights it would have reached unbroken.
        progress: show progress bars.
        device: where to train. By default a loaded model stays where it is, and a named one goes
            to a CUDA GPU if there is one.
    """
    if kl_target is None:
        is_function = callable(reward) and not isinstance(reward, ClassifierReward)
        kl_target = 0.0 if is_function else CLASSIFIER_KL_TARGET
    arguments = locals()
    settings = Settings(**{name: arguments[name] for name in Settings.__dataclass_fields__})
    require_integer("steps", steps, 1)
    require_integer("eval_samples", eval_samples, 0)
    require_integer("checkpoint_every", checkpoint_every, 1)
    if resume and output_dir is None:
        raise ValueError("resume=True needs the output_dir of the run to continue")
    prompts = load_prompts(STARTER_TRAIN if prompts is None else prompts, prompt_column)
    held_out = STARTER_HELD_OUT if eval_prompts is None else eval_prompts
    held_out = load_prompts(held_out, prompt_column, "eval_prompts") if eval_samples else []

    folder = RunFolder(fresh_name() if output_dir is None else Path(output_dir))
    with folder.claimed(resume):
        model, tokenizer = pretrained.load_causal(model, tokenizer, device)
        with borrow(model, tokenizer, settings) as policy:
            policy.check([*prompts, *held_out])
            trainer = Trainer(policy, Reward(reward, model.device), prompts, settings)
            _fit(trainer, folder, steps, checkpoint_every, progress)
            samples, summary = [], None
            if held_out:
                with bars.evaluating(len(held_out), progress) as advance:
                    sides = own_sides(policy, trainer.reward)
                    done = evaluate_with(sides, held_out, eval_samples, seed, advance)
                samples, summary = done.pairs(), done.summary()
                summary["also_in_training"] = len(set(prompts) & set(held_out))
        folder.save_model(model, tokenizer)
        run = {
            "model": pretrained.name_of(model),
            "reward": trainer.reward.name,
            "prompts": len(prompts),
            "steps": len(trainer.history),
            **asdict(settings),
        }
        report = make_report(run, trainer.history, summary, samples)
        write_report(folder.path, report, samples)
    return TrainResult(
        model=model, tokenizer=tokenizer, output_dir=folder.path, report=report, samples=samples
    )
