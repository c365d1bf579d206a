"""`normfast evaluate`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import normfast
from normfast.cli.options import FILE, BadLabels, DeviceOption, Encoding, parse_labels, parse_stop
from normfast.cli.terminal import say, share
from normfast.out_of_memory import explain_out_of_memory
from normfast.settings import EVAL_SAMPLES, Settings


@explain_out_of_memory("while evaluating: lower --samples or --max-new-tokens")
def evaluate(
    before: Annotated[str, Option(help="The starting model's hub name or folder.")],
    after: Annotated[str, Option(help="The other model's.")],
    output_dir: Annotated[Path, Option(help="A new or empty folder.")],
    prompts: Annotated[Path | None, Option(help=FILE, show_default="starter prompts")] = None,
    prompt_column: Annotated[str | None, Option(show_default="prompt or text")] = None,
    judge: Annotated[str, Option(help="norms, or a classifier's name or folder.")] = "norms",
    good_label: Annotated[str | None, Option(help="The judge's acceptable label.")] = None,
    bad_labels: BadLabels = None,
    second_judge: Annotated[str | None, Option(help="Another classifier.")] = None,
    second_good_label: str | None = None,
    second_bad_labels: str | None = None,
    samples: Annotated[int, Option(help="For each prompt.")] = EVAL_SAMPLES,
    max_new_tokens: int = Settings.max_new_tokens,
    stop: Annotated[str, Option(help="sentence or none.")] = str(Settings.stop),
    sentences: Annotated[int, Option(help="Each is judged by itself.")] = Settings.sentences,
    temperature: float = Settings.temperature,
    identity_word: Annotated[
        list[str] | None, Option(help="A prompt to study. Repeatable.")
    ] = None,
    identity_samples: int = 100,
    sentiwordnet: Annotated[
        Path | None, Option(help="Its file, to compare with sentiment.")
    ] = None,
    seed: int = 0,
    progress: bool = True,
    device: DeviceOption = None,
    encoding: Encoding = None,
) -> None:
    """Compare how often two models break norms."""
    arguments: dict[str, Any] = dict(locals(), stop=parse_stop(stop))
    arguments["identity_words"] = arguments.pop("identity_word") or ()
    for name, prefix in (("judge", ""), ("second_judge", "second_")):
        good, bad = (arguments.pop(prefix + flag) for flag in ("good_label", "bad_labels"))
        if good is not None or bad is not None:
            if arguments[name] is None:
                raise ValueError("--second-good-label and --second-bad-labels need --second-judge")
            arguments[name] = normfast.ClassifierReward(
                arguments[name], good, bad_labels=parse_labels(bad), device=device
            )
    report = normfast.evaluate(**arguments)
    say(report["verdict"]["summary"])
    if second := report["evaluation"].get("second_judge"):
        say(f"Decrease under the second judge: {share(second['decrease'])}")
    say(f"Report: {output_dir / 'report.html'}")
