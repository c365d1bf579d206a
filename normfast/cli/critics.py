"""`normfast critics`."""

from typer import Typer

import normfast
from normfast.cli.options import Arguments, flags_of
from normfast.cli.terminal import say, share
from normfast.out_of_memory import explain_out_of_memory
from normfast.supervised.config import CriticsConfig, FlowCriticConfig

app = Typer(help="Critics that steer a frozen model.", no_args_is_help=True)


@app.command()
@flags_of(CriticsConfig)
@explain_out_of_memory("while training: lower --num-beams or --top-k")
def train(arguments: Arguments) -> None:
    """Train a Learning to Write committee, for `generate --critics`."""
    committee = normfast.train_critics(**arguments)
    for name, weight in committee.weights.items():
        accuracy = committee.record["accuracy"].get(name)
        measured = f", right on {share(accuracy)} of held-out pairs" if accuracy else ""
        say(f"{name}: weight {weight:.2f}{measured}")
    say(f"Saved {arguments['output_dir']}")


@app.command()
@flags_of(FlowCriticConfig)
def flow(arguments: Arguments) -> None:
    """Train the narrative-flow critic, for `summarize --flow`."""
    found = normfast.train_flow_critic(**arguments)
    say(f"Right on {share(found['accuracy'])} of {found['pairs']:,} held-out pairs")
    say(f"Ranks the next sentence above a shuffled one in {share(found['ranking_accuracy'])}")
    say(f"Saved {arguments['output_dir']}")
