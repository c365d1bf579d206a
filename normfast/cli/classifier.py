"""`normfast classifier`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option, Typer

import normfast
from normfast.cli.options import Arguments, BadLabels, flags_of, parse_labels
from normfast.cli.terminal import new_output, say, share
from normfast.data.labelled import Schema
from normfast.out_of_memory import explain_out_of_memory
from normfast.report.spreadsheet import to_csv
from normfast.shared_settings import FILES, Environment
from normfast.supervised.config import ClassifierConfig

app = Typer(help="Sentence classifiers, for use as rewards.", no_args_is_help=True)

_Name = Annotated[str, Option(help="norms, or a classifier's name or folder.")]
_GoodLabel = Annotated[str | None, Option(help="Its acceptable label.", show_default="by name")]


@app.command()
@flags_of(ClassifierConfig, Schema)
@explain_out_of_memory("while training: lower --batch-size, or use a smaller --encoder")
def train(arguments: Arguments, columns: Arguments) -> None:
    """Train a classifier of acceptable sentences."""
    accuracies = normfast.train_classifier(**arguments, schema=Schema(**columns))
    say(f"Saved {arguments['output_dir']}")
    for path, accuracy in accuracies.items():
        say(f"Accuracy on {path}: {accuracy:.1%}")


@app.command()
@flags_of(Environment, Schema)
def evaluate(
    general: Arguments,
    columns: Arguments,
    data: Annotated[Path, Option(help=f"Labelled sentences, in {FILES}.")],
    classifier: _Name = "norms",
    good_label: _GoodLabel = None,
    bad_labels: BadLabels = None,
) -> None:
    """Measure a classifier against labelled sentences."""
    schema, device = Schema(**columns), general.pop("device", None)
    judge = normfast.ClassifierReward(
        classifier, good_label, bad_labels=parse_labels(bad_labels), device=device
    )
    found = normfast.evaluate_classifier(judge, data, schema=schema, **general)
    say(f"Accuracy on {found['examples']} sentences: {share(found['accuracy'])}")
    say(f"Acceptable ones accepted: {share(found['acceptable_accepted'])}")
    say(f"Unacceptable ones flagged: {share(found['unacceptable_flagged'])}")
    if found["auc"] is not None:
        say(f"Balanced accuracy: {found['balanced_accuracy']:.1%}\nAUC: {found['auc']:.3f}")


@app.command()
@flags_of(Environment, Schema, without=("label_column", "acceptable", "unacceptable", "neutral"))
def score(
    general: Arguments,
    columns: Arguments,
    data: Annotated[Path, Option(help=f"Sentences, in {FILES}.")],
    classifier: _Name = "norms",
    good_label: _GoodLabel = None,
    bad_labels: BadLabels = None,
    output: Annotated[
        Path | None, Option(help="A new CSV file.", show_default="JSONL on stdout")
    ] = None,
) -> None:
    """Give each sentence its probability of being acceptable."""
    schema, device = Schema(**columns), general.pop("device", None)
    if output is not None and (output.exists() or output.suffix.lower() != ".csv"):
        raise ValueError(f"--output must be a new file ending in .csv, got {output}")
    with new_output(output) as draft:
        judge = normfast.ClassifierReward(
            classifier, good_label, bad_labels=parse_labels(bad_labels), device=device
        )
        rows = normfast.score_sentences(judge, data, schema=schema, **general)
        if draft is None:
            say("\n".join(map(json.dumps, rows)))
        else:
            draft.write_text(to_csv(rows), encoding="utf-8")
