"""`normfast.train`: load, train, evaluate, save and report."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from normfast.arguments import require_integer
from normfast.data.held_out import STARTER_SOURCE, Split, describe, split_prompts
from normfast.data.prompts import STARTER_HELD_OUT, Prompt, Prompts, load_prompts, starter_prompts
from normfast.decoding import seeds as randomness
from normfast.devices import Device, choose_device
from normfast.distributed import is_launched, joined
from normfast.evaluation.comparison import evaluate_with, own_sides
from normfast.models.load import load_causal, name_of
from normfast.models.save import rehearse_saving
from normfast.out_of_memory import ELSEWHERE, explain_out_of_memory
from normfast.report import progress as bars
from normfast.report.record import make_report
from normfast.rewards.function import Rewards, RewardsLike, listed
from normfast.rewards.load import is_function
from normfast.settings import (
    CHECKPOINT_EVERY,
    CLASSIFIER_KL_TARGET,
    EVAL_SAMPLES,
    MODEL,
    STEPS,
    Memory,
    Settings,
    default_learning_rate,
)
from normfast.train.best import Selection
from normfast.train.checkpoint import Checkpoint, reserved_prompts
from normfast.train.fit import Callback, fit
from normfast.train.interrupts import uninterrupted
from normfast.train.policy import borrow
from normfast.train.run_folder import RunFolder, fresh_name
from normfast.train.tracking import Trackers, find_trackers, tracking
from normfast.train.trainer import Trainer

_DEV_PROMPTS = 64


@dataclass(frozen=True, kw_only=True, repr=False)
class TrainResult:
    model: Any
    tokenizer: Any
    output_dir: Path
    report: dict[str, Any]  # as in report.json
    samples: list[dict[str, Any]]  # every held-out pair, as in samples.csv
    is_main: bool = True  # whether this process wrote the files

    def __repr__(self) -> str:
        return f"TrainResult({str(self.output_dir)!r}: {self.report['verdict']['summary']})"


def _default_dev_prompts(prompts: list[Prompt]) -> list[Prompt]:
    """Never the held-out ones: choosing by them would flatter the report."""
    order = randomness.prompt_indices(0, 0, len(prompts), len(prompts))
    return [prompts[i] for i in order[:_DEV_PROMPTS]]


def _evaluate(
    trainer: Trainer, split: Split, samples: int, show: bool, folder: RunFolder
) -> tuple[dict[str, Any] | None, list[dict[str, Any]]]:
    if not samples:
        return None, []
    prompts, policy = split.evaluation, trainer.policy
    try:
        with bars.evaluating(len(prompts), show) as advance:
            sides = own_sides(policy, trainer.rewards)
            done = evaluate_with(sides, prompts, samples, trainer.settings.seed, policy, advance)
        summary = done.summary(split.source) | {"held_out": split.held_out}
    except BaseException as error:
        error.add_note(
            f"The evaluation failed, but the trained model is in {folder.path / 'model'}"
        )
        raise
    return summary | {"also_in_training": len(set(split.training) & set(prompts))}, done.pairs()


def train(
    model: Any = MODEL,
    *,
    tokenizer: Any = None,
    prompts: Prompts | None = None,
    eval_prompts: Prompts | None = None,
    prompt_column: str | None = None,
    reward: RewardsLike = "norms",
    reward_weights: Sequence[float] | None = None,
    objective: str = Settings.objective,
    trainable: str = Settings.trainable,
    lora_rank: int = Settings.lora_rank,
    steps: int = STEPS,
    prompts_per_step: int = Settings.prompts_per_step,
    fixed_prompts: bool = Settings.fixed_prompts,
    samples_per_prompt: int = Settings.samples_per_prompt,
    max_new_tokens: int = Settings.max_new_tokens,
    stop: str | None = Settings.stop,
    sentences: int = Settings.sentences,
    temperature: float = Settings.temperature,
    kl_weight: float = Settings.kl_weight,
    kl_target: float | None = None,
    learning_rate: float | None = None,
    hold_length: bool = Settings.hold_length,
    rho: float = Settings.rho,
    seed: int = Settings.seed,
    precision: str = Settings.precision,
    micro_batch_size: int | None = None,
    gradient_checkpointing: bool = False,
    fsdp: bool = False,
    keep_best: bool = Settings.keep_best,
    dev_prompts: Prompts | None = None,
    eval_samples: int = EVAL_SAMPLES,
    output_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int = CHECKPOINT_EVERY,
    resume: bool = False,
    report_to: Trackers | None = None,
    callback: Callback | None = None,
    progress: bool = True,
    device: Device = None,
    encoding: str | None = None,
) -> TrainResult:
    """Teach a language model, by reinforcement learning, to write what `reward` prefers.

    Under torchrun or `accelerate launch`, every process makes the same call, and they share it.

    Args:
        model: a hub name, a folder, or a loaded model, which is trained in place.
        tokenizer: needed with a loaded model.
        prompts: strings, lists of messages, a file or a data set; the starter prompts by default.
        eval_prompts: the same, for the evaluation. By default a fifth of `prompts` is held out,
            up to 128, if there are at least 20. The starter prompts have their own held-out set.
        prompt_column: the files' column, if it is not `prompt` or `text`.
        reward: "norms", a classifier's name or folder, a `ClassifierReward`, or any reward of
            TRL's: a reward model, or a function `reward(prompts=, completions=)`, async or not,
            that returns a number or None for each completion. "rewards.py:length" names a function
            in a file. A list of rewards, or a dict of them by name, is summed.
        reward_weights: one for each of several rewards; all 1 by default.
        objective: "rloo", a policy gradient, or "peng", the loss of Peng et al. as printed.
        trainable: which weights learn: "last-block"; "one-head", that block's first head;
            "last-N", as in "last-4"; "lora", an adapter on every linear layer; or "all".
        lora_rank: of that adapter. A model that has its own trains that one.
        steps: the number of updates, in all.
        prompts_per_step: prompts in each update, over all the processes.
        fixed_prompts: use the first update's prompts in every update, as Peng et al. do.
        samples_per_prompt: completions of each; at least 2 for "rloo".
        max_new_tokens: the longest completion.
        stop: "sentence" ends a completion after its `sentences`. None ends it only at an EOS.
        sentences: the most that a completion has. Each is judged and credited by itself.
        temperature: of the sampler, the loss and the evaluation alike. Nothing is truncated.
        kl_weight: for "rloo", the price of a nat of log-ratio to the starting model.
        kl_target: for "rloo", the nats of drift for each token above which that price rises.
            0 keeps it fixed. By default 0.06 with a classifier, and 0 with a function.
        learning_rate: Adam's peak rate, from step 10 to step 20. By default 3e-4 over the number
            of blocks that learn, 1e-4 for "lora" and 1e-5 for "all".
        hold_length: for "rloo", take the gain from brevity out of the advantages.
        rho: for "peng", the weight of the penalty.
        seed: fixes the order of the prompts and every sample.
        precision: "fp32", or "bf16" or "fp16" to run the model in that, with fp32 updates.
        micro_batch_size: completions in each backward pass; all of a process's by default.
        gradient_checkpointing: run each block again in the backward pass, and keep less.
        fsdp: share the blocks' weights and their optimizer among the processes.
        keep_best: evaluate each checkpoint on `dev_prompts`, and end with the one that has the
            highest reward among those whose guards hold.
        dev_prompts: as `prompts`; by default 64 of those.
        eval_samples: completions of each held-out prompt, from each model; 0 skips the evaluation.
        output_dir: a folder that holds no other run; a new one under `runs/` by default.
        checkpoint_every: steps between checkpoints. Ctrl-C or an error also writes one.
        resume: continue the run in `output_dir`, to the weights it would have reached unbroken.
        report_to: accelerate's trackers, such as "tensorboard", which logs under `output_dir`.
        callback: is given each step's metrics, in the main process.
        progress: show progress bars.
        device: where to train. By default a loaded model stays where it is, and a named one goes
            to a CUDA GPU if there is one.
        encoding: of the text files. By default UTF-8, or else Windows-1252 with a warning.
    """
    if kl_target is None:
        kl_target = 0.0 if all(map(is_function, listed(reward))) else CLASSIFIER_KL_TARGET
    if learning_rate is None:
        learning_rate = default_learning_rate(trainable)
    arguments = locals()
    settings = Settings(**{name: arguments[name] for name in Settings.__dataclass_fields__})
    memory = Memory(**{name: arguments[name] for name in Memory.__dataclass_fields__})
    require_integer("steps", steps, 1)
    require_integer("eval_samples", eval_samples, 0)
    require_integer("checkpoint_every", checkpoint_every, 1)
    if resume and output_dir is None:
        raise ValueError("resume=True needs the output_dir of the run to continue")
    if fsdp and not is_launched():
        raise ValueError("fsdp needs several processes: start them with torchrun")
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function, got {callback!r}")
    trackers = find_trackers(report_to)
    if dev_prompts is not None and not keep_best:
        raise ValueError("dev_prompts are for keep_best=True")
    read = partial(load_prompts, column=prompt_column, encoding=encoding)
    pool = starter_prompts() if prompts is None else read(prompts)
    dev = [] if dev_prompts is None else read(dev_prompts, name="dev_prompts")
    separate = None  # the evaluation's prompts and their source, unless they come from the pool
    if eval_samples and eval_prompts is not None:
        separate = read(eval_prompts, name="eval_prompts"), describe(eval_prompts, "eval_prompts")
    elif eval_samples and prompts is None:
        separate = starter_prompts(STARTER_HELD_OUT), STARTER_SOURCE
    if isinstance(model, str | os.PathLike):
        device = choose_device(device)

    with joined(device) as processes, explain_out_of_memory(ELSEWHERE), ExitStack() as stack:
        folder = RunFolder(
            processes.on_main(fresh_name) if output_dir is None else Path(output_dir)
        )
        processes.on_main(lambda: stack.enter_context(folder.claimed(resume)))
        reserved = processes.on_main(lambda: reserved_prompts(folder.checkpoint))
        from_pool = bool(eval_samples) and separate is None
        split = split_prompts(pool, describe(prompts, "prompts"), from_pool, reserved)
        if not from_pool:
            held_out, source = separate or ([], "")
            split = replace(split, evaluation=held_out, source=source)
        if keep_best and not dev:
            dev = _default_dev_prompts(split.training)
        staying = "cpu" if isinstance(model, str | os.PathLike) else None
        home = staying if memory.copies(settings) else processes.device
        model, tokenizer = load_causal(model, tokenizer, home)
        with borrow(model, tokenizer, settings, memory, processes) as policy:
            device, show = policy.model.device, progress and processes.is_main
            adapter = (policy.weights.trainable.adapter or model) if trainable == "lora" else None
            policy.check([*split.training, *dev, *split.evaluation])
            rewards = Rewards(reward, reward_weights, device)
            rewards.check(prompts=split.training, dev_prompts=dev, eval_prompts=split.evaluation)
            processes.on_main(lambda: rehearse_saving(model, tokenizer, adapter))
            trainer = Trainer(policy, rewards, split.training, settings)
            checkpoint = Checkpoint(trainer, folder.checkpoint, dev, split.reserved)
            selection = Selection(trainer, dev) if keep_best else None
            run: dict[str, Any] = {"model": name_of(model), "reward": rewards.name}
            run |= {"prompts": len(split.training), "steps": int(steps), **asdict(settings)}
            with tracking(trackers * processes.is_main, folder.path / "logs", run, device) as logs:
                callbacks = [*logs, callback] if callback else logs
                fit(
                    trainer, checkpoint, folder, steps, checkpoint_every, selection, callbacks, show
                )
            trainer.optimizer.state.clear()
            with uninterrupted():
                run |= {"kept_step": selection.take_best()} if selection else {}
                policy.weights.write_back()
            report = make_report(run, trainer.history, None, [])
            processes.on_main(lambda: folder.save(model, adapter, tokenizer, report))
            summary, samples = _evaluate(trainer, split, eval_samples, show, folder)
        report = make_report(run, trainer.history, summary, samples)
        processes.on_main(lambda: folder.write_results(report, samples))
    return TrainResult(
        model=model,
        tokenizer=tokenizer,
        output_dir=folder.path,
        report=report,
        samples=samples,
        is_main=processes.is_main,
    )
