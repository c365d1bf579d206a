"""`normfast train` and `python -m normfast.train`."""

from collections.abc import Sequence
from typing import Annotated

from typer import Option, Typer

import normfast
from normfast.cli.options import Arguments, flags_of, parse_labels
from normfast.cli.terminal import run, say
from normfast.train.config import TrainConfig


def _for_each(rewards: list[str], values: list[str] | None, flag: str) -> Sequence[str | None]:
    if values and len(values) != len(rewards):
        raise ValueError(
            f"give {flag} once for each of the {len(rewards)} rewards, or '' to skip one"
        )
    return [value or None for value in values or [""] * len(rewards)]


@flags_of(TrainConfig)
def train(
    arguments: Arguments,
    good_label: Annotated[
        list[str] | None, Option(help="The classifier's label to reward. Once for each reward.")
    ] = None,
    bad_labels: Annotated[
        list[str] | None,
        Option(help="Or its labels to avoid, such as insult,threat. Once for each reward."),
    ] = None,
    reward_dtype: Annotated[
        str, Option(help="The reward models' dtype: float32, bfloat16, float16, int8 or int4.")
    ] = "float32",
) -> None:
    """Teach a language model to write fewer norm-breaking sentences."""
    if good_label or bad_labels or reward_dtype != "float32":
        names = arguments.get("reward", [TrainConfig.reward])
        goods = _for_each(names, good_label, "--good-label")
        bads = map(parse_labels, _for_each(names, bad_labels, "--bad-labels"))
        from normfast.distributed import joined
        from normfast.rewards.load import load_reward

        # Each process loads them on its own device.
        with joined(arguments.get("device")) as processes:
            arguments["reward"] = [
                load_reward(*x, device=processes.device, dtype=reward_dtype)
                for x in zip(names, goods, bads, strict=True)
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
