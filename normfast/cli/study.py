"""`normfast study`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import normfast
from normfast.cli.options import FILE, Column, DeviceOption, Encoding
from normfast.cli.terminal import say, say_table
from normfast.out_of_memory import explain_out_of_memory
from normfast.report.study import formatted
from normfast.settings import MODEL


@explain_out_of_memory("in the study: lower --batch-size, --new-tokens or the number of beams")
def study(
    human: Annotated[list[Path], Option(help=f"A document in each row: {FILE}")],
    output_dir: Annotated[Path, Option(help="A new or empty folder.")],
    model: Annotated[str, Option(help="A hub name or folder.")] = MODEL,
    tokenizer: Annotated[str | None, Option(show_default="the model's")] = None,
    method: Annotated[
        list[str] | None,
        Option(help="Such as greedy, beams=16 or top_p=0.9. Repeatable.", show_default="seven"),
    ] = None,
    texts: Annotated[int, Option(help="For each method, at most.")] = 5000,
    beam_texts: Annotated[int | None, Option(show_default="as many")] = None,
    sweep_texts: Annotated[int, Option(help="For each value of k or p. 0 skips them.")] = 32,
    prompt_tokens: int = 40,
    new_tokens: int = 200,
    phrase: Annotated[str, Option(help="For the plot of repetition.")] = " I don't know.",
    tune: Annotated[bool, Option("--tune", help="Match human perplexity.")] = False,
    ratings: Annotated[list[Path] | None, Option(help="A filled sheet. Repeatable.")] = None,
    ratings_key: Annotated[Path | None, Option(help="The sheets' key.json.")] = None,
    seed: int = 0,
    batch_size: int = 64,
    resume: Annotated[bool, Option("--resume", help="Keep the texts that are there.")] = False,
    progress: bool = True,
    device: DeviceOption = None,
    encoding: Encoding = None,
    text_column: Column = None,
) -> None:
    """Compare decoding methods with human text."""
    arguments: dict[str, Any] = dict(locals(), ratings=ratings or ())
    if methods := arguments.pop("method"):
        arguments["methods"] = methods
    record = normfast.study(**arguments)
    say_table(formatted(record["table"]))
    for row in record["tuned"]:
        edge = "" if row["within_range"] else ", at the end of its range"
        say(
            "{setting}={value} gives {perplexity:.2f}, against people's {human:.2f}".format_map(row)
            + edge
        )
    say(f"Report: {output_dir / 'report.html'}")
