"""`normfast train` and `python -m normfast.train`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Option, Typer

import normfast
from normfast.cli.options import FILE, DeviceOption, Encoding, parse_labels, parse_stop
from normfast.cli.terminal import run, say
from normfast.settings import (
    CHECKPOINT_EVERY,
    CLASSIFIER_KL_TARGET,
    EVAL_SAMPLES,
    MODEL,
    STEPS,
    Settings,
)


def _for_each(rewards: list[str], values: list[str] | None, flag: str) -> Sequence[str | None]:
    if values and len(values) != len(rewards):
        raise ValueError(
            f"give {flag} once for each of the {len(rewards)} rewards, or '' to skip one"
        )
    return [value or None for value in values or [""] * len(rewards)]


def train(
    model: Annotated[str, Option(help="A hub name or folder.")] = MODEL,
    tokenizer: Annotated[str | None, Option(show_default="the model's")] = None,
    prompts: Annotated[Path | None, Option(help=FILE, show_default="starter prompts")] = None,
    eval_prompts: Annotated[
        Path | None, Option(help=FILE, show_default="a part of --prompts")
    ] = None,
    prompt_column: Annotated[str | None, Option(show_default="prompt or text")] = None,
    reward: Annotated[
        list[str], Option(help="norms, a model's name or folder, or file.py:function. Repeatable.")
    ] = ["norms"],  # noqa: B006
    reward_weights: Annotated[list[float] | None, Option(help="Once for each reward.")] = None,
    good_label: Annotated[
        list[str] | None, Option(help="The classifier's label to reward. Once for each.")
    ] = None,
    bad_labels: Annotated[
        list[str] | None, Option(help="Or its labels to avoid, as insult,threat. Once for each.")
    ] = None,
    reward_dtype: Annotated[str, Option(help="float32, bfloat16, float16 or int8.")] = "float32",
    objective: Annotated[str, Option(help="rloo or peng.")] = Settings.objective,
    trainable: Annotated[
        str, Option(help="last-block, one-head, last-N, lora or all.")
    ] = Settings.trainable,
    lora_rank: int = Settings.lora_rank,
    steps: Annotated[int, Option(help="Updates in all.")] = STEPS,
    prompts_per_step: int = Settings.prompts_per_step,
    fixed_prompts: Annotated[bool, Option(help="The same in every step.")] = Settings.fixed_prompts,
    samples_per_prompt: int = Settings.samples_per_prompt,
    max_new_tokens: int = Settings.max_new_tokens,
    stop: Annotated[str, Option(help="sentence or none.")] = str(Settings.stop),
    sentences: Annotated[int, Option(help="Each is judged by itself.")] = Settings.sentences,
    temperature: float = Settings.temperature,
    kl_weight: Annotated[float, Option(help="rloo: the price of drift.")] = Settings.kl_weight,
    kl_target: Annotated[
        float | None,
        Option(help="rloo: where it rises; 0 for never.", show_default=str(CLASSIFIER_KL_TARGET)),
    ] = None,
    learning_rate: Annotated[float | None, Option(show_default="by --trainable")] = None,
    hold_length: Annotated[bool, Option(help="rloo: no gain from brevity.")] = Settings.hold_length,
    rho: Annotated[float, Option(help="peng: the penalty's weight.")] = Settings.rho,
    seed: int = Settings.seed,
    precision: Annotated[str, Option(help="fp32, bf16 or fp16.")] = Settings.precision,
    micro_batch_size: Annotated[int | None, Option(help="Completions in a backward pass.")] = None,
    gradient_checkpointing: bool = False,
    fsdp: Annotated[bool, Option(help="Share the weights among the processes.")] = False,
    keep_best: Annotated[bool, Option(help="End with the best checkpoint.")] = Settings.keep_best,
    dev_prompts: Annotated[Path | None, Option(help="For --keep-best.")] = None,
    eval_samples: Annotated[int, Option(help="For each prompt; 0 skips it.")] = EVAL_SAMPLES,
    output_dir: Annotated[Path | None, Option(show_default="a new folder in runs/")] = None,
    checkpoint_every: Annotated[int, Option(help="In steps.")] = CHECKPOINT_EVERY,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --output-dir.")] = False,
    report_to: Annotated[list[str] | None, Option(help="Such as tensorboard. Repeatable.")] = None,
    progress: bool = True,
    device: DeviceOption = None,
    encoding: Encoding = None,
) -> None:
    """Teach a language model to write fewer norm-breaking sentences."""
    arguments: dict[str, Any] = dict(locals(), stop=parse_stop(stop))
    del arguments["good_label"], arguments["bad_labels"], arguments["reward_dtype"]
    if good_label or bad_labels or reward_dtype != "float32":
        goods = _for_each(reward, good_label, "--good-label")
        bads = map(parse_labels, _for_each(reward, bad_labels, "--bad-labels"))
        from normfast.distributed import joined
        from normfast.rewards.load import load_reward

        with joined(device) as processes:  # so that each process loads them on its own device
            arguments["reward"] = [
                load_reward(*x, device=processes.device, dtype=reward_dtype)
                for x in zip(reward, goods, bads, strict=True)
            ]
    result = normfast.train(**arguments)
    if not result.is_main:
        return
    say(result.report["verdict"]["summary"])
    if evaluation := result.report["evaluation"]:
        say("Evaluated on {prompts} prompts: {source}".format_map(evaluation))
    say(f"Model:  {result.output_dir / 'model'}")
    say(f"Report: {result.output_dir / 'report.html'}")


def main() -> None:
    app = Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(train)
    run(app)
