"""`normfast finetune`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import normfast
from normfast.cli.options import FILE, Column, DeviceOption, Encoding, Values, take_schema
from normfast.cli.terminal import say
from normfast.out_of_memory import explain_out_of_memory
from normfast.settings import MODEL


@explain_out_of_memory("while fine-tuning: lower --batch-tokens or --context")
def finetune(
    corpus: Annotated[list[Path], Option(help=f"A text in each row: {FILE}")],
    output_dir: Annotated[Path, Option(help="A new or empty folder.")],
    model: Annotated[str, Option(help="A hub name or folder.")] = MODEL,
    tokenizer: Annotated[str | None, Option(show_default="the model's")] = None,
    eval_corpus: Annotated[list[Path] | None, Option(help="For the perplexity.")] = None,
    mixture: Annotated[str | None, Option(help="ext or bal, of labelled texts.")] = None,
    max_tokens: Annotated[int | None, Option(show_default="the whole corpus")] = None,
    epochs: int = 1,
    context: Annotated[int, Option(help="Longer texts are cut into pieces.")] = 256,
    batch_tokens: int = 1024,
    learning_rate: float = 1e-4,
    seed: int = 0,
    progress: bool = True,
    device: DeviceOption = None,
    encoding: Encoding = None,
    text_column: Column = None,
    label_column: Column = None,
    acceptable: Values = None,
    unacceptable: Values = None,
    neutral: Values = None,
) -> None:
    """Teach a language model the language of a corpus."""
    arguments: dict[str, Any] = dict(locals(), eval_corpus=eval_corpus or ())
    schema = take_schema(arguments)
    record = normfast.finetune(**arguments, schema=schema)
    say(f"Trained on {record['tokens']:,} tokens, and saved {output_dir}")
    if record["perplexity"]:
        say(
            "Held-out perplexity went from {before:.1f} to {after:.1f}".format_map(
                record["perplexity"]
            )
        )
