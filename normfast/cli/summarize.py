"""`normfast summarize`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

import normfast
from normfast.cli.options import Arguments, JsonlFile, flags_of
from normfast.cli.terminal import new_output, say, write_jsonl
from normfast.data.text import read_text
from normfast.generation.config import SummarizeConfig
from normfast.out_of_memory import explain_out_of_memory


@flags_of(SummarizeConfig)
@explain_out_of_memory("while summarising: lower --candidates or --max-new-tokens")
def summarize(
    arguments: Arguments,
    document: Annotated[Path | None, Argument(help="A text file that is one document.")] = None,
    output: JsonlFile = None,
) -> None:
    """Summarise a document as text, or a table of them as JSONL with every candidate."""
    if (document is None) != ("documents" in arguments):
        raise ValueError("give one document, or a table of them with --documents")
    if document is not None:
        arguments["documents"] = [read_text(document, arguments.get("encoding"))]
    with new_output(output) as draft:
        results = normfast.summarize(**arguments)
        if document is not None and output is None:
            say(results[0]["summary"])
        else:
            write_jsonl(results, draft)
