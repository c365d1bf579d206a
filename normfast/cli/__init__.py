"""The `normfast` command."""

from typing import Annotated

import typer

import normfast
from normfast.cli import (
    bench,
    chat,
    classifier,
    critics,
    evaluate,
    finetune,
    generate,
    info,
    push,
    ratings,
    run,
    study,
    summarize,
    terminal,
    train,
)

app = typer.Typer(
    help="Fast, exact sampling, and reinforcement learning against norm-breaking text.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _show_version(wanted: bool) -> None:
    if wanted:
        terminal.say(f"normfast {normfast.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


app.command()(train.train)
app.command()(generate.generate)
app.command()(chat.chat)
app.command()(finetune.finetune)
app.command()(evaluate.evaluate)
app.command()(push.push)
app.command()(study.study)
app.command()(summarize.summarize)
app.command()(run.run)
app.command()(bench.bench)
app.command()(info.info)
app.add_typer(classifier.app, name="classifier")
app.add_typer(critics.app, name="critics")
app.add_typer(ratings.app, name="ratings")


def main() -> None:
    terminal.run(app)
