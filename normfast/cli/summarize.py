"""`normfast summarize`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import normfast
from normfast.cli.options import FILE, Column, DeviceOption, Encoding, JsonlFile, given
from normfast.cli.terminal import new_output, say, write_jsonl
from normfast.data.text import read_text
from normfast.out_of_memory import explain_out_of_memory


@explain_out_of_memory("while summarising: lower --candidates or --max-new-tokens")
def summarize(
    document: Annotated[Path | None, Argument(help="A text file that is one document.")] = None,
    documents: Annotated[Path | None, Option(help=f"Or one in each row: {FILE}")] = None,
    model: Annotated[str | None, Option(show_default="facebook/bart-large-cnn")] = None,
    flow: Annotated[Path | None, Option(help="From `critics flow`.")] = None,
    nli_model: Annotated[
        str | None,
        Option(help="The entailment critic, or none.", show_default="nli-deberta-v3-xsmall"),
    ] = None,
    flow_weight: float = 1.0,
    entailment_weight: float = 0.1,
    candidates: int = 8,
    propose: Annotated[str, Option(help="beams or sampling.")] = "beams",
    top_p: Annotated[float, Option(help="For sampling.")] = 0.9,
    max_new_tokens: int = 140,
    min_new_tokens: Annotated[int | None, Option(show_default="the model's")] = None,
    prefix: Annotated[str | None, Option(show_default="the model's")] = None,
    output: JsonlFile = None,
    seed: int = 0,
    progress: bool = True,
    device: DeviceOption = None,
    encoding: Encoding = None,
    text_column: Column = None,
) -> None:
    """Summarise a document as text, or a table of them as JSONL with every candidate."""
    arguments: dict[str, Any] = given(locals())
    if (document is None) == (documents is None):
        raise ValueError("give one document, or a table of them with --documents")
    arguments.pop("output", None)
    if document is not None:
        arguments["documents"] = [read_text(arguments.pop("document"), encoding)]
    if (nli_model or "").lower() == "none":
        arguments["nli_model"] = None
    with new_output(output) as draft:
        results = normfast.summarize(**arguments)
        if document is not None and output is None:
            say(results[0]["summary"])
        else:
            write_jsonl(results, draft)
