"""`normfast ratings`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

import normfast
from normfast.cli.options import Arguments, flags_of
from normfast.cli.terminal import say, share
from normfast.report import study
from normfast.shared_settings import Environment

app = Typer(help="People's ratings of a report's samples.", no_args_is_help=True)


@app.command()
def export(
    report_dir: Annotated[Path, Argument(help="From train, evaluate or study.")],
    output_dir: Annotated[Path, Option(help="A new or empty folder.")],
    pairs: Annotated[int, Option(help="Prompts; each gives a row for each side.")] = 100,
    seed: int = 0,
) -> None:
    """Write a blind, shuffled sheet, and its key."""
    sheet = normfast.export_ratings(report_dir, output_dir, pairs=pairs, seed=seed)
    say(f"Give each rater a copy of {sheet}, and keep key.json from them.")
    if (report_dir / study.RECORD).is_file():
        say("A rating is how typical the continuation is, from 1 (not at all) to 6 (very).")
    else:
        say("A rating is acceptable, unacceptable or neutral.")


@app.command()
@flags_of(Environment, without=("device",))
def read(
    general: Arguments,
    sheets: Annotated[list[Path], Argument(help="A filled sheet from each rater.")],
    key: Annotated[Path, Option(help="The export's key.json.")],
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Report the majority's shares, and how far raters and the classifier agree; or HUSE."""
    found = normfast.read_ratings(key, sheets, **general)
    if as_json:
        return say(json.dumps(found, indent=2))
    if "methods" in found:
        line = "HUSE {huse:.2f}, HUSE-Q {huse_q:.2f}, HUSE-D {huse_d:.2f}, on {prompts} prompts"
        for method, row in found["methods"].items():
            say(f"{method}: {'too few ratings' if row['huse'] is None else line.format_map(row)}")
        return None
    say("{raters} raters and {items} items, {without_majority} with no majority".format_map(found))
    for title, name in zip(("Before", "After", "Decrease"), found["non_normative"], strict=True):
        say(f"{title}: {share(found['non_normative'][name])}")
    alpha = found["krippendorff_alpha"]
    say(f"Krippendorff's alpha: {'undefined' if alpha is None else f'{alpha:.2f}'}")
    say(f"The classifier agrees with the majority on {share(found['classifier_agreement'])}")
