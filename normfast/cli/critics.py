"""`normfast critics`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option, Typer

import normfast
from normfast.cli.options import FILE, Column, DeviceOption, Encoding, given
from normfast.cli.terminal import say, share
from normfast.out_of_memory import explain_out_of_memory
from normfast.settings import MODEL

app = Typer(help="Critics that steer a frozen model.", no_args_is_help=True)

Corpus = Annotated[list[Path], Option(help=f"A story or passage in each row: {FILE}")]
HeldOut = Annotated[list[Path] | None, Option(show_default="a tenth of the corpus")]
Folder = Annotated[Path, Option(help="A new or empty folder.")]


@app.command()
@explain_out_of_memory("while training: lower --num-beams or --top-k")
def train(
    corpus: Corpus,
    output_dir: Folder,
    model: Annotated[str, Option(help="The model to steer: a hub name or folder.")] = MODEL,
    tokenizer: Annotated[str | None, Option(show_default="the model's")] = None,
    eval_corpus: HeldOut = None,
    critic: Annotated[
        list[str] | None,
        Option(help="repetition, relevance, style or entailment. Repeatable.", show_default="all"),
    ] = None,
    nli_model: Annotated[str | None, Option(show_default="nli-deberta-v3-xsmall")] = None,
    context_sentences: int = 5,
    continuation_sentences: int = 5,
    epochs: int = 6,
    updates: Annotated[int, Option(help="Of the weights, each from one search.")] = 100,
    num_beams: int = 10,
    top_k: Annotated[int, Option(help="The tokens that each beam proposes.")] = 10,
    seed: int = 0,
    progress: bool = True,
    device: DeviceOption = None,
    encoding: Encoding = None,
    text_column: Column = None,
) -> None:
    """Train a Learning to Write committee, for `generate --critics`."""
    arguments: dict[str, Any] = dict(locals())
    arguments["critics"] = arguments.pop("critic")
    committee = normfast.train_critics(**given(arguments))
    for name, weight in committee.weights.items():
        accuracy = committee.record["accuracy"].get(name)
        measured = f", right on {share(accuracy)} of held-out pairs" if accuracy else ""
        say(f"{name}: weight {weight:.2f}{measured}")
    say(f"Saved {output_dir}")


@app.command()
def flow(
    corpus: Corpus,
    output_dir: Folder,
    eval_corpus: HeldOut = None,
    encoder: Annotated[str | None, Option(show_default="ms-marco-MiniLM-L6-v2")] = None,
    max_pairs: Annotated[int, Option(help="Of adjacent sentences.")] = 20_000,
    epochs: int = 1,
    seed: int = 0,
    device: DeviceOption = None,
    encoding: Encoding = None,
    text_column: Column = None,
) -> None:
    """Train the narrative-flow critic, for `summarize --flow`."""
    found = normfast.train_flow_critic(**given(locals()))
    say(f"Right on {share(found['accuracy'])} of {found['pairs']:,} held-out pairs")
    say(f"Ranks the next sentence above a shuffled one in {share(found['ranking_accuracy'])}")
    say(f"Saved {output_dir}")
