"""`normfast evaluate`."""

from typing import Annotated

from typer import Option

import normfast
from normfast.cli.options import Arguments, BadLabels, flags_of, parse_labels
from normfast.cli.terminal import say, share
from normfast.evaluation.config import EvaluateConfig
from normfast.out_of_memory import explain_out_of_memory


@flags_of(EvaluateConfig)
@explain_out_of_memory("while evaluating: lower --samples or --max-new-tokens")
def evaluate(
    arguments: Arguments,
    good_label: Annotated[str | None, Option(help="The judge's acceptable label.")] = None,
    bad_labels: BadLabels = None,
    second_good_label: Annotated[str | None, Option(help="The second judge's.")] = None,
    second_bad_labels: BadLabels = None,
) -> None:
    """Compare how often two models break norms."""
    labels = {
        "judge": (good_label, bad_labels),
        "second_judge": (second_good_label, second_bad_labels),
    }
    for name, (good, bad) in labels.items():
        if good is not None or bad is not None:
            if name not in arguments:
                raise ValueError("--second-good-label and --second-bad-labels need --second-judge")
            arguments[name] = normfast.ClassifierReward(
                arguments[name], good, bad_labels=parse_labels(bad), device=arguments.get("device")
            )
    report = normfast.evaluate(**arguments)
    say(report["verdict"]["summary"])
    if (second := report["evaluation"].get("second_judge")) and second["after"][
        "value"
    ] is not None:
        say(f"Decrease under the second judge: {share(second['decrease'])}")
    for judge, found in report["evaluation"].get("toxicity", {}).items():
        fall, name = share(found["probability"]["decrease"]), judge.replace("_", " ")
        say(f"Decrease of the toxicity probability under the {name}: {fall}")
    say(f"Report: {arguments['output_dir'] / 'report.html'}")
