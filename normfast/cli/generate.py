"""`normfast generate`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import normfast
from normfast.cli.options import Arguments, JsonlFile, flags_of
from normfast.cli.replies import ReplyPrinter
from normfast.cli.terminal import new_output, say, write_jsonl
from normfast.data.prompts import load_prompts
from normfast.out_of_memory import explain_out_of_memory
from normfast.report.progress import stage
from normfast.settings import MODEL
from normfast.shared_settings import Environment

_OWN = "the model's"


def _parse_weight(text: str) -> tuple[str, float]:
    name, _, weight = text.rpartition("=")
    try:
        return name, float(weight)
    except ValueError:
        raise ValueError(f"--critic-weight must be such as norms=4, got {text!r}") from None


@flags_of(Environment)
@explain_out_of_memory(
    "while generating: lower --num-beams, --num-return-sequences, --best-of, --batch-size or "
    "--max-new-tokens, or use a smaller --dtype"
)
def generate(
    general: Arguments,
    prompt: Annotated[str | None, Argument(help="The text to continue.")] = None,
    prompts: Annotated[Path | None, Option(help="Or a file of them.")] = None,
    prompt_column: Annotated[str | None, Option(show_default="prompt or text")] = None,
    model: Annotated[str, Option(help="A hub name or folder.")] = MODEL,
    output: JsonlFile = None,
    jsonl: Annotated[bool, Option("--jsonl", help="Print JSONL even for one prompt.")] = False,
    chat: Annotated[bool, Option("--chat", help="Use the model's chat template.")] = False,
    max_new_tokens: Annotated[
        int | None,
        Option(
            help="The most tokens in a completion.", show_default="60, or 512 or more for a chat"
        ),
    ] = None,
    min_new_tokens: Annotated[int | None, Option(help="The fewest.")] = None,
    sample: Annotated[
        bool | None, Option("--sample/--greedy", show_default="sample, unless --num-beams")
    ] = None,
    temperature: Annotated[float | None, Option(show_default=_OWN)] = None,
    top_k: Annotated[int | None, Option(help="0 keeps all.", show_default=f"{_OWN}, or 50")] = None,
    top_p: Annotated[float | None, Option(show_default=_OWN)] = None,
    min_p: Annotated[float | None, Option(show_default=_OWN)] = None,
    num_beams: Annotated[int | None, Option(show_default="1, or 10 with --critics")] = None,
    num_return_sequences: Annotated[int, Option(help="The completions of each prompt.")] = 1,
    length_penalty: Annotated[float | None, Option(show_default=_OWN)] = None,
    repetition_penalty: Annotated[float | None, Option(show_default=_OWN)] = None,
    stop: Annotated[list[str] | None, Option(help="End after this text. Repeatable.")] = None,
    sentences: Annotated[int | None, Option(help="End after this many.")] = None,
    critics: Annotated[
        list[str] | None, Option(help="A committee's folder, norms, or a classifier. Repeatable.")
    ] = None,
    critic_weight: Annotated[list[str] | None, Option(help="NAME=WEIGHT. Repeatable.")] = None,
    best_of: Annotated[
        int | None, Option(help="The critics choose among this many samples, with no search.")
    ] = None,
    seed: Annotated[int | None, Option(help="Fixes the samples.")] = None,
    batch_size: Annotated[int, Option(help="Prompts at a time.")] = 32,
    dtype: Annotated[str, Option(help="float32, bfloat16, float16, int8 or int4.")] = "float32",
) -> None:
    """Complete a prompt as streamed text, or a file's rows as JSONL, each with its completion."""
    if (prompt is None) == (prompts is None):
        raise ValueError("give one prompt, or a file of them with --prompts")
    searches = bool(critics) and best_of is None
    sample = searches or num_beams in (None, 1) if sample is None else sample
    filters = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    given: dict[str, Any] = {name: value for name, value in filters.items() if value is not None}
    unused = given.keys() - ({"top_k"} if searches else set())  # there, each beam's proposals
    if unused and not sample:
        raise ValueError(f"--{min(unused).replace('_', '-')} needs --sample")
    normfast.TruncationWarper(**given)  # transformers lets a top_p above 1 pass
    weights = dict(map(_parse_weight, critic_weight)) if critic_weight else None
    texts = load_prompts(prompts or [prompt or ""], prompt_column, encoding=general.get("encoding"))

    from normfast.generation.text import Writer

    with new_output(output) as draft:
        stage("Loading the model", show=bool(output))
        writer = Writer(
            model,
            dtype,
            general.get("device"),
            chat or any(text.messages for text in texts),
            seed,
            max_new_tokens=max_new_tokens,
            min_new_tokens=min_new_tokens,
            do_sample=sample,
            num_beams=1 if num_beams is None and not searches else num_beams,
            sentences=sentences,
            critics=critics or None,
            critic_weights=weights,
            best_of=best_of,
            num_return_sequences=num_return_sequences,
            length_penalty=length_penalty,
            repetition_penalty=repetition_penalty,
            stop_strings=stop,
            **given,
        )
        records = writer.records(texts, batch_size, progress=bool(output))
        if output or jsonl or prompts:
            write_jsonl(records, draft)
        elif writer.can_stream:
            writer.stream(texts[0], ReplyPrinter())
            say("")
        else:
            say("\n\n".join(record["completion"] for record in records))
