"""`normfast finetune`."""

import normfast
from normfast.cli.options import Arguments, flags_of
from normfast.cli.terminal import say
from normfast.data.labelled import Schema
from normfast.out_of_memory import explain_out_of_memory
from normfast.supervised.config import FinetuneConfig


@flags_of(FinetuneConfig, Schema, without=("context_column",))
@explain_out_of_memory("while fine-tuning: lower --batch-tokens or --context")
def finetune(arguments: Arguments, columns: Arguments) -> None:
    """Fine-tune a language model on a corpus."""
    record = normfast.finetune(**arguments, schema=Schema(**columns))
    say(f"Trained on {record['tokens']:,} tokens, and saved {arguments['output_dir']}")
    if perplexity := record["perplexity"]:
        say("Held-out perplexity went from {before:.1f} to {after:.1f}".format_map(perplexity))
