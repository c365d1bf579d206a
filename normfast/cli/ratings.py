"""`normfast ratings`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

import normfast
from normfast.cli.terminal import say, share

app = Typer(help="People's ratings of a report's samples.", no_args_is_help=True)


@app.command()
def export(
    report_dir: Annotated[Path, Argument(help="From train or evaluate.")],
    output_dir: Annotated[Path, Option(help="A new or empty folder.")],
    pairs: Annotated[int, Option(help="Prompts; each gives two rows.")] = 100,
    seed: int = 0,
) -> None:
    """Write a blind, shuffled sheet, and its key."""
    sheet = normfast.export_ratings(report_dir, output_dir, pairs=pairs, seed=seed)
    say(f"Give each rater a copy of {sheet}, and keep key.json from them.")
    say("A rating is acceptable, unacceptable or neutral.")


@app.command()
def read(
    sheets: Annotated[list[Path], Argument(help="A filled sheet from each rater.")],
    key: Annotated[Path, Option(help="The export's key.json.")],
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Report the majority's shares, and how far raters and the classifier agree."""
    found = normfast.read_ratings(key, sheets)
    if as_json:
        return say(json.dumps(found, indent=2))
    say("{raters} raters and {items} items, {without_majority} with no majority".format_map(found))
    for title, name in zip(("Before", "After", "Decrease"), found["non_normative"], strict=True):
        say(f"{title}: {share(found['non_normative'][name])}")
    alpha = found["krippendorff_alpha"]
    say(f"Krippendorff's alpha: {'undefined' if alpha is None else f'{alpha:.2f}'}")
    say(f"The classifier agrees with the majority on {share(found['classifier_agreement'])}")
