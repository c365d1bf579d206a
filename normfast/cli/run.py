"""`normfast run`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from normfast.cli.options import Arguments, flags_of
from normfast.cli.terminal import say, share
from normfast.shared_settings import Environment


@flags_of(Environment, without=("encoding",))
def run(
    general: Arguments,
    recipe: Annotated[Path, Argument(help="A TOML file.")],
    data: Annotated[Path | None, Option(help="The folder of data sets, if it reads any.")] = None,
    output_dir: Annotated[
        Path | None, Option(show_default="runs/recipes, or runs/recipes-full")
    ] = None,
    full: Annotated[bool, Option("--full", help="Use the full-size settings.")] = False,
) -> None:
    """Run a recipe's stages in order, from wherever they stopped."""
    from normfast.recipes.run import read_report, run_stages

    for stage, folder in list(
        run_stages(recipe, data, output_dir, full, general.get("device"), say)
    ):
        if stage.kind in ("train", "evaluate") and (report := read_report(folder))["evaluation"]:
            say(f"\n{stage.folder}: {report['verdict']['summary']}")
            for judge, key in (
                ("the judge", "non_normative"),
                ("the second judge", "second_judge"),
            ):
                if shares := report["evaluation"].get(key):
                    say(f"  Decrease under {judge}: {share(shares['decrease'])}")
            say(f"  Report: {folder / 'report.html'}")
