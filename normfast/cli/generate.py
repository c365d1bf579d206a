"""`normfast generate`."""

import json
from pathlib import Path
from typing import Annotated, Any

import torch
from typer import Argument, Option

import normfast
from normfast import storage
from normfast.arguments import require_choice
from normfast.cli.options import DeviceOption
from normfast.cli.terminal import say
from normfast.data.prompts import load_prompts
from normfast.settings import MODEL

_OWN = "the model's"


def generate(
    prompt: Annotated[str | None, Argument(help="The text to continue.")] = None,
    prompts: Annotated[Path | None, Option(help="Or a file of them.")] = None,
    prompt_column: Annotated[str | None, Option(show_default="prompt or text")] = None,
    model: Annotated[str, Option(help="A hub name or folder.")] = MODEL,
    output: Annotated[Path | None, Option(help="A new JSONL file.", show_default="stdout")] = None,
    jsonl: Annotated[bool, Option("--jsonl", help="Print JSONL even for one prompt.")] = False,
    chat: Annotated[bool, Option("--chat", help="Use the model's chat template.")] = False,
    max_new_tokens: int = 60,
    min_new_tokens: int | None = None,
    sample: Annotated[
        bool | None, Option("--sample/--greedy", show_default="sample, unless --num-beams")
    ] = None,
    temperature: Annotated[float | None, Option(show_default=_OWN)] = None,
    top_k: Annotated[int | None, Option(help="0 keeps all.", show_default=f"{_OWN}, or 50")] = None,
    top_p: Annotated[float | None, Option(show_default=_OWN)] = None,
    min_p: Annotated[float | None, Option(show_default=_OWN)] = None,
    num_beams: int = 1,
    num_return_sequences: int = 1,
    length_penalty: Annotated[float | None, Option(show_default=_OWN)] = None,
    repetition_penalty: Annotated[float | None, Option(show_default=_OWN)] = None,
    stop: Annotated[list[str] | None, Option(help="End after this text. Repeatable.")] = None,
    seed: int | None = None,
    batch_size: Annotated[int, Option(help="Prompts at a time.")] = 32,
    dtype: Annotated[str, Option(help="float32, bfloat16 or float16.")] = "float32",
    device: DeviceOption = None,
) -> None:
    """Complete a prompt as streamed text, or a file of prompts as JSONL."""
    if (prompt is None) == (prompts is None):
        raise ValueError("give one prompt, or a file of them with --prompts")
    require_choice("--dtype", dtype, ("float32", "bfloat16", "float16"))
    sample = num_beams == 1 if sample is None else sample
    filters = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    given: dict[str, Any] = {name: value for name, value in filters.items() if value is not None}
    if given and not sample:
        raise ValueError(f"--{min(given).replace('_', '-')} needs --sample")
    normfast.TruncationWarper(**given)  # transformers lets a top_p above 1 pass
    if output is not None and output.exists():
        raise FileExistsError(f"{output} exists: choose another --output")
    texts = load_prompts(prompts or [prompt or ""], prompt_column)

    from normfast.hf.text import Writer

    writer = Writer(
        model,
        getattr(torch, dtype),
        device,
        chat or any(text.messages for text in texts),
        seed,
        max_new_tokens=max_new_tokens,
        min_new_tokens=min_new_tokens,
        do_sample=sample,
        num_beams=num_beams,
        num_return_sequences=num_return_sequences,
        length_penalty=length_penalty,
        repetition_penalty=repetition_penalty,
        stop_strings=stop,
        **given,
    )
    records = writer.records(texts, batch_size)
    if output is not None:
        with storage.atomic(output) as draft, draft.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)
    elif jsonl or prompts:
        for record in records:
            say(json.dumps(record))
    elif writer.can_stream:
        writer.stream(texts[0], lambda text: say(text, end=""))
        say("")
    else:
        say("\n\n".join(record["completion"] for record in records))
