"""The `normfast` command."""

import typer

from normfast.cli import classifier, generate, info, train
from normfast.cli.terminal import run

app = typer.Typer(
    help="Fast, exact sampling, and reinforcement learning against norm-breaking text.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(train.train)
app.command()(generate.generate)
app.command()(info.info)
app.add_typer(classifier.app, name="classifier")


def main() -> None:
    run(app)
