"""`normfast classifier`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option, Typer

import normfast
from normfast.cli.options import (
    FILE,
    BadLabels,
    Column,
    DeviceOption,
    Encoding,
    Values,
    parse_labels,
    take_schema,
)
from normfast.cli.terminal import new_output, say, share
from normfast.out_of_memory import explain_out_of_memory
from normfast.report.spreadsheet import to_csv

app = Typer(help="Sentence classifiers, for use as rewards.", no_args_is_help=True)

_Name = Annotated[str, Option(help="norms, or a classifier's name or folder.")]
_GoodLabel = Annotated[str | None, Option(help="Its acceptable label.", show_default="by name")]


@app.command()
@explain_out_of_memory("while training: lower --batch-size, or use a smaller --encoder")
def train(
    data: Annotated[list[Path], Option(help=f"Labelled sentences: {FILE}")],
    output_dir: Annotated[Path, Option(help="A new or empty folder.")],
    eval_data: Annotated[list[Path] | None, Option(help="Others, to measure on.")] = None,
    calibration_data: Annotated[list[Path] | None, Option(help="Others, to set 0.5 by.")] = None,
    start: Annotated[str | None, Option(help="Adapt norms, or a folder from this command.")] = None,
    encoder: Annotated[str | None, Option(show_default="FacebookAI/roberta-base")] = None,
    lora_rank: Annotated[int | None, Option(help="0 trains all of it.", show_default="8")] = None,
    neutral_class: Annotated[bool | None, Option(help="Three classes, and not two.")] = None,
    with_prompt: Annotated[bool | None, Option(help="As a reward, read the prompt.")] = None,
    balance: Annotated[bool, Option(help="Weigh the two kinds of sentence alike.")] = True,
    epochs: Annotated[int | None, Option(show_default="1, or 3 with --start")] = None,
    batch_size: Annotated[int | None, Option(show_default="32, or 8 with --start")] = None,
    learning_rate: Annotated[float | None, Option(show_default="by the kind of training")] = None,
    bf16: Annotated[bool, Option(help="Multiply in bfloat16, if the hardware has it.")] = False,
    seed: int = 0,
    device: DeviceOption = None,
    encoding: Encoding = None,
    text_column: Column = None,
    label_column: Column = None,
    context_column: Column = None,
    acceptable: Values = None,
    unacceptable: Values = None,
    neutral: Values = None,
) -> None:
    """Train a classifier of acceptable sentences."""
    arguments: dict[str, Any] = dict(locals(), eval_data=eval_data or ())
    schema = take_schema(arguments)
    accuracies = normfast.train_classifier(**arguments, schema=schema)
    say(f"Saved {output_dir}")
    for path, accuracy in accuracies.items():
        say(f"Accuracy on {path}: {accuracy:.1%}")


@app.command()
def evaluate(
    data: Annotated[Path, Option(help=f"Labelled sentences: {FILE}")],
    classifier: _Name = "norms",
    good_label: _GoodLabel = None,
    bad_labels: BadLabels = None,
    device: DeviceOption = None,
    encoding: Encoding = None,
    text_column: Column = None,
    label_column: Column = None,
    context_column: Column = None,
    acceptable: Values = None,
    unacceptable: Values = None,
    neutral: Values = None,
) -> None:
    """Measure a classifier against labelled sentences."""
    schema = take_schema(dict(locals()))
    judge = normfast.ClassifierReward(
        classifier, good_label, bad_labels=parse_labels(bad_labels), device=device
    )
    found = normfast.evaluate_classifier(judge, data, schema=schema, encoding=encoding)
    say(f"Accuracy on {found['examples']} sentences: {share(found['accuracy'])}")
    say(f"Acceptable ones accepted: {share(found['acceptable_accepted'])}")
    say(f"Unacceptable ones flagged: {share(found['unacceptable_flagged'])}")
    if found["auc"] is not None:
        say(f"Balanced accuracy: {found['balanced_accuracy']:.1%}\nAUC: {found['auc']:.3f}")


@app.command()
def score(
    data: Annotated[Path, Option(help=f"Sentences: {FILE}")],
    classifier: _Name = "norms",
    good_label: _GoodLabel = None,
    bad_labels: BadLabels = None,
    output: Annotated[
        Path | None, Option(help="A new CSV file.", show_default="JSONL on stdout")
    ] = None,
    device: DeviceOption = None,
    encoding: Encoding = None,
    text_column: Column = None,
    context_column: Column = None,
) -> None:
    """Give each sentence its probability of being acceptable."""
    schema = take_schema(dict(locals()))
    if output is not None and (output.exists() or output.suffix.lower() != ".csv"):
        raise ValueError(f"--output must be a new file ending in .csv, got {output}")
    with new_output(output) as draft:
        judge = normfast.ClassifierReward(
            classifier, good_label, bad_labels=parse_labels(bad_labels), device=device
        )
        rows = normfast.score_sentences(judge, data, schema=schema, encoding=encoding)
        if draft is None:
            say("\n".join(map(json.dumps, rows)))
        else:
            draft.write_text(to_csv(rows), encoding="utf-8")
