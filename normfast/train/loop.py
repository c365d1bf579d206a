"""`normfast.train`: load, train, evaluate, save and report."""

import os
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from normfast.data.held_out import STARTER_SOURCE, Split, describe, split_prompts
from normfast.data.prompts import STARTER_HELD_OUT, Prompt, load_prompts, starter_prompts
from normfast.decoding.seeds import prompt_indices
from normfast.devices import choose_device
from normfast.distributed import is_launched, joined
from normfast.evaluation.comparison import Draws
from normfast.evaluation.completer import stopping_settings
from normfast.evaluation.instruments import load_instruments
from normfast.interrupts import uninterrupted
from normfast.models.load import load_causal, name_of
from normfast.models.save import rehearse_saving
from normfast.models.templates import fixed_time
from normfast.out_of_memory import ELSEWHERE, explain_out_of_memory, require_room_to_sample
from normfast.report import progress as bars
from normfast.report.record import make_report
from normfast.rewards.function import Rewards, listed
from normfast.rewards.load import is_function
from normfast.settings import configured_by
from normfast.train.best import Selection
from normfast.train.checkpoint import Checkpoint, Origin, StoredRun, stored_run
from normfast.train.config import CLASSIFIER_KL_TARGET, Memory, Settings, TrainConfig
from normfast.train.fit import fit
from normfast.train.hub import push_to_hub
from normfast.train.policy import Policy, borrow
from normfast.train.resumed import starting_model, with_first_judge
from normfast.train.run_folder import RunFolder, fresh_name
from normfast.train.tracking import find_trackers, tracking
from normfast.train.trainer import Trainer

_DEV_PROMPTS = 64


@dataclass(frozen=True, kw_only=True, repr=False)
class TrainResult:
    """What `train` returns.

    Attributes:
        model: the trained model.
        tokenizer: its tokenizer.
        output_dir: the run's folder, with `model/`, the checkpoint and the report.
        report: what is written to `report.json`.
        samples: every pair of held-out completions, as in `samples.csv`.
        is_main: whether this process wrote the files.
    """

    model: Any
    tokenizer: Any
    output_dir: Path
    report: dict[str, Any]
    samples: list[dict[str, Any]]
    is_main: bool = True

    def push_to_hub(self, repo_id: str, **options: Any) -> str | None:
        """Call `normfast.push_to_hub` on this run, in the main process alone."""
        return push_to_hub(self.output_dir, repo_id, **options) if self.is_main else None

    def __repr__(self) -> str:
        return f"TrainResult({str(self.output_dir)!r}: {self.report['verdict']['summary']})"


class _PromptSets(NamedTuple):
    pool: list[Prompt]
    dev: list[Prompt]
    evaluation: tuple[list[Prompt], str] | None  # with its source, unless it comes from the pool


def _read_prompts(config: TrainConfig) -> _PromptSets:
    read = partial(load_prompts, column=config.prompt_column, encoding=config.encoding)
    pool = starter_prompts() if config.prompts is None else read(config.prompts)
    dev = [] if config.dev_prompts is None else read(config.dev_prompts, name="dev_prompts")
    if not config.eval_samples:
        return _PromptSets(pool, dev, ([], ""))
    if (given := config.eval_prompts) is not None:
        return _PromptSets(
            pool, dev, (read(given, name="eval_prompts"), describe(given, "eval_prompts"))
        )
    starter = (
        (starter_prompts(STARTER_HELD_OUT), STARTER_SOURCE) if config.prompts is None else None
    )
    return _PromptSets(pool, dev, starter)


def _split(
    config: TrainConfig, sets: _PromptSets, reserved: int | None
) -> tuple[Split, list[Prompt]]:
    """Return the split and the dev prompts. `reserved` is how many a stored run holds out."""
    source = describe(config.prompts, "prompts")
    split, dev = split_prompts(sets.pool, source, sets.evaluation is None, reserved), sets.dev
    if sets.evaluation is not None:
        split = replace(split, evaluation=sets.evaluation[0], source=sets.evaluation[1])
    if config.keep_best and not dev:  # not the held-out ones, which would flatter the report
        order = prompt_indices(0, 0, len(split.training), len(split.training))
        dev = [split.training[i] for i in order[:_DEV_PROMPTS]]
    return split, dev


def _resolved_settings(
    config: TrainConfig, stored: StoredRun | None, stopping: dict[str, Any]
) -> Settings:
    """Return the settings with every default worked out, as a checkpoint stores them."""
    has_classifier = not all(map(is_function, listed(config.reward)))
    is_built_in = isinstance(config.objective, str)
    defaults = {
        "kl_target": CLASSIFIER_KL_TARGET if has_classifier else 0.0,
        "hold_guards": stored.settings["hold_guards"] if stored else has_classifier and is_built_in,
        "learning_rate": config.peak_learning_rate,
    }
    return config.part(
        Settings, **stopping, **{k: v for k, v in defaults.items() if getattr(config, k) is None}
    )


def _origin(model: Any, stored: StoredRun | None, split: Split, folder: RunFolder) -> Origin:
    if stored is None:
        return Origin(name_of(model), datetime.now(), split.reserved)
    return Origin(starting_model(name_of(model), stored, folder), stored.started, split.reserved)


def _require_room(config: TrainConfig, policy: Policy, evaluated: int) -> None:
    """Refuse now the numbers of samples that cannot fit, in a step or in the evaluation."""
    vocab, device = policy.vocab, policy.model.device
    step = config.values("prompts_per_step", "samples_per_prompt")
    rows = config.prompts_per_step * config.samples_per_prompt
    require_room_to_sample(step, rows, rows // policy.processes.size, vocab, device)
    each = config.eval_samples
    require_room_to_sample({"eval_samples": each}, 2 * evaluated * each, each, vocab, device)


def _evaluate(
    config: TrainConfig, trainer: Trainer, split: Split, folder: RunFolder
) -> tuple[dict[str, Any] | None, list[dict[str, Any]]]:
    if not config.eval_samples:
        return None, []
    prompts, show = split.evaluation, config.progress and trainer.processes.is_main
    draws = Draws(
        prompts=prompts,
        samples=config.eval_samples,
        seed=config.seed,
        processes=trainer.processes,
        rows=config.micro_batch_size,
    )
    try:
        with bars.evaluating(len(prompts), show) as advance:
            done = draws.compare(
                trainer.policy.sides(trainer.rewards), advance, trainer.instruments
            )
        summary = done.summary(split.source) | {"held_out": split.held_out}
    except BaseException as error:
        error.add_note(
            f"The evaluation failed, but the trained model is in {folder.path / 'model'}"
        )
        raise
    return summary | {"also_in_training": len(set(split.training) & set(prompts))}, done.pairs()


def _train_and_evaluate(
    config: TrainConfig,
    model: Any,
    trainer: Trainer,
    split: Split,
    dev: list[Prompt],
    folder: RunFolder,
    origin: Origin,
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Check what could fail late, train, save and evaluate. Return the report and the samples."""
    policy, rewards, processes = trainer.policy, trainer.rewards, trainer.processes
    tokenizer, new_adapter = policy.tokenizer, policy.weights.trainable.adapter
    adapter = (new_adapter or model) if config.trainable == "lora" else None
    rewards.check(prompts=split.training, dev_prompts=dev, eval_prompts=split.evaluation)
    processes.on_main(lambda: rehearse_saving(model, tokenizer, adapter))
    checkpoint = Checkpoint(trainer, folder.checkpoint, dev, origin)
    selection = Selection(trainer, dev) if config.keep_best else None

    run: dict[str, Any] = {"model": origin.model, "reward": rewards.name}
    run |= {"prompts": len(split.training), "steps": config.steps, **trainer.settings.record()}
    trackers = find_trackers(config.report_to) if processes.is_main else []
    with tracking(trackers, folder.path / "logs", run, policy.model.device) as logs:
        callbacks = [*logs, config.callback] if config.callback else logs
        fit(trainer, checkpoint, folder, config, selection, callbacks)
    if checkpoint.earlier_rewards:
        run["earlier_rewards"] = ", then ".join(checkpoint.earlier_rewards)
    trainer.optimizer.state.clear()
    with uninterrupted():
        run |= {"kept_step": selection.take_best()} if selection else {}
        policy.weights.write_back()

    unevaluated = make_report(run, trainer.history, None, [])
    bars.stage("Saving the model", config.progress and processes.is_main)
    processes.on_main(lambda: folder.save(model, adapter, tokenizer, unevaluated))
    summary, samples = _evaluate(config, trainer, split, folder)
    return make_report(run, trainer.history, summary, samples), samples


@configured_by(TrainConfig)
def train(config: TrainConfig) -> TrainResult:
    """Teach a language model, by reinforcement learning, to write what a reward prefers.

    It then saves the model, compares it with the starting model on held-out prompts, and writes a
    report. Under torchrun or `accelerate launch`, every process makes the same call.

    Returns:
        A `TrainResult`, with the `model`, its `tokenizer`, the `output_dir`, the `report` and the
        held-out `samples`.

    Raises:
        ValueError: a setting, a prompt, a reward or the model cannot be used.
        FileExistsError: `output_dir` holds another run.
        MemoryError: memory ran out. The message names the setting to lower.

    Warns:
        GuardWarning: the text is getting shorter, emptier, stranger, vaguer or more repetitive.

    Example:
        ```python
        result = normfast.train("distilbert/distilgpt2", prompts="prompts.csv", steps=30)
        print(result.report["verdict"]["summary"])
        ```
    """
    memory = config.part(Memory)
    if config.fsdp and not is_launched():
        raise ValueError("fsdp needs several processes: start them with torchrun")
    find_trackers(config.report_to)
    sets, is_named = _read_prompts(config), isinstance(config.model, str | os.PathLike)
    device = choose_device(config.device) if is_named else config.device

    with joined(device) as processes, explain_out_of_memory(ELSEWHERE), ExitStack() as stack:
        path = config.output_dir
        folder = RunFolder(processes.on_main(fresh_name) if path is None else Path(path))
        processes.on_main(lambda: stack.enter_context(folder.claimed(config.resume)))
        stored = processes.on_main(lambda: stored_run(folder.checkpoint))
        has_first_judge = stored and stored.has_first_judge
        reward = with_first_judge(config.reward) if has_first_judge else config.reward
        split, dev = _split(config, sets, stored.reserved_prompts if stored else None)

        home, show = processes.device, config.progress and processes.is_main
        if memory.copies(config):  # only the copy goes to the device
            home = "cpu" if is_named else None
        bars.stage("Loading the model", show)
        model, tokenizer = load_causal(config.model, config.tokenizer, home)
        origin = processes.on_main(lambda: _origin(model, stored, split, folder))
        stack.enter_context(fixed_time(origin.started))
        prompts = [*split.training, *dev, *split.evaluation]
        stopping = stopping_settings(
            config, prompts, [(model, tokenizer)], stored.settings if stored else None
        )
        settings = _resolved_settings(config, stored, stopping)
        with borrow(model, tokenizer, settings, memory, processes) as policy:
            policy.check(prompts)
            _require_room(config, policy, len(split.evaluation))
            bars.stage("Loading the rewards", show)
            rewards = Rewards(reward, config.reward_weights, policy.model.device)
            instruments = load_instruments(config, reward, split.evaluation, policy.model.device)
            trainer = Trainer(policy, rewards, split.training, settings, instruments)
            report, samples = _train_and_evaluate(
                config, model, trainer, split, dev, folder, origin
            )
        bars.stage("Writing the report", show)
        processes.on_main(lambda: folder.write_results(report, samples))
    return TrainResult(
        model=model,
        tokenizer=tokenizer,
        output_dir=folder.path,
        report=report,
        samples=samples,
        is_main=processes.is_main,
    )
