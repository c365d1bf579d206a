"""`normfast chat`."""

import secrets
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from prompt_toolkit import PromptSession
from prompt_toolkit.output import create_output
from rich.console import Console
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text
from typer import Argument, Option

import normfast
from normfast.cli.options import Arguments, flags_of
from normfast.cli.replies import ReplyPrinter
from normfast.cli.terminal import inert, say
from normfast.shared_settings import Environment

if TYPE_CHECKING:
    from normfast.generation.chat import Conversation

_MODEL, _OWN = "HuggingFaceTB/SmolLM2-135M-Instruct", "the model's"
_HELP = "Ctrl-C stops an answer. /clear starts again, and /exit or Ctrl-D ends the chat."


def _hint(text: object) -> None:
    print(inert(text), file=sys.stderr, flush=True)


def _answer(conversation: "Conversation", message: str) -> None:
    conversation.answer(message, ReplyPrinter())
    say("\n")


def _compare(sides: Sequence["Conversation"], judge: Any, message: str) -> None:
    """Stream the answers before and after training into two columns, and then score them."""
    thoughts, texts, scores = ["", ""], ["", ""], ["", ""]

    def table() -> Table:
        columns = (Column(f"{x} training", ratio=1, overflow="fold") for x in ("Before", "After"))
        shown = Table(*columns, expand=True)
        if any(thoughts):
            shown.add_row(*(Text(inert(x.strip()), "dim") for x in thoughts), end_section=True)
        shown.add_row(*(Text(inert(text)) for text in texts), end_section=True)
        shown.add_row(*(Text(inert(score)) for score in scores))
        return shown

    def write(side: int, piece: tuple[str, str]) -> None:
        thoughts[side] += piece[0]
        texts[side] += piece[1]

    with Live(console=Console(), get_renderable=table, refresh_per_second=8):
        answers = [x.answer(message, partial(write, side)) for side, x in enumerate(sides)]
        found = judge([x.prompt for x in answers], completions=texts)
        scores[:] = (f"{judge.__name__} {score:.2f}" for score in found)
    say("")


def _converse(sides: Sequence["Conversation"], respond: Callable[[str], None]) -> None:
    is_typed = sys.stdin.isatty()
    read: Callable[[], str] = input
    if is_typed:  # prompt_toolkit takes a paste of several lines as one message
        read = PromptSession[str]("> ", output=create_output(always_prefer_tty=True)).prompt
        _hint(_HELP)
    if not sides[0].is_chat:
        _hint("The model has no chat template, so it continues each line as a text of its own.")
    while True:
        try:
            message = read().strip()
            if message == "/exit":
                return
            if message == "/clear":
                for conversation in sides:
                    conversation.messages.clear()
            elif message:
                respond(message)
        except EOFError:
            return
        except KeyboardInterrupt:
            _hint(f"\n{_HELP}")
        except ValueError as error:  # such as a message that is too long. The chat is not lost.
            if not is_typed:
                raise
            _hint(f"Error: {error}")


@flags_of(Environment, without=["encoding"])
def chat(
    general: Arguments,
    name: Annotated[str | None, Argument(metavar="[MODEL]", help="The same as --model.")] = None,
    model: Annotated[
        str | None,
        Option(help="A hub name, or a model's, adapter's or run's folder.", show_default=_MODEL),
    ] = None,
    compare: Annotated[
        bool,
        Option("--compare", help="Show a run's answers before and after training, with scores."),
    ] = False,
    before: Annotated[
        str | None, Option(help="The model to compare with.", show_default="the run's start")
    ] = None,
    judge: Annotated[
        str | None, Option(help="The classifier that scores them.", show_default="the run's")
    ] = None,
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    max_new_tokens: Annotated[
        int | None,
        Option(
            help="The most tokens in a reply.", min=1, show_default="512, or 2048 with thoughts"
        ),
    ] = None,
    thinking: Annotated[
        bool | None,
        Option("--thinking/--no-thinking", help="Think before answering.", show_default=_OWN),
    ] = None,
    sample: Annotated[bool, Option("--sample/--greedy")] = True,
    temperature: Annotated[float | None, Option(show_default=_OWN)] = None,
    top_k: Annotated[int | None, Option(help="0 keeps all.", show_default=f"{_OWN}, or 50")] = None,
    top_p: Annotated[float | None, Option(show_default=_OWN)] = None,
    min_p: Annotated[float | None, Option(show_default=_OWN)] = None,
    repetition_penalty: Annotated[float | None, Option(show_default=_OWN)] = None,
    assistant_model: Annotated[str | None, Option(help="A smaller model that drafts.")] = None,
    prompt_lookup_num_tokens: Annotated[
        int | None, Option(help="Or draft up to this many tokens from the chat so far.", min=1)
    ] = None,
    seed: Annotated[int | None, Option(help="Fixes the samples.")] = None,
    dtype: Annotated[
        str,
        Option(help="auto, which is as it is stored, float32, bfloat16, float16, int8 or int4."),
    ] = "auto",
) -> None:
    """Talk with a model, an adapter or a run. Ctrl-C stops an answer and keeps the chat."""
    if name and model:
        raise ValueError("give the model once, with or without --model")
    model, device = name or model or _MODEL, general.get("device")
    filters = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    given: dict[str, Any] = {key: value for key, value in filters.items() if value is not None}
    if given and not sample:
        raise ValueError(f"--{min(given).replace('_', '-')} needs --sample")
    normfast.TruncationWarper(**given)  # transformers lets a top_p above 1 pass

    from normfast.generation.chat import Conversation, load_assistant, run_origins

    if compare or before is not None or judge is not None:
        before, judge = run_origins(Path(model), before, judge)
    start = partial(
        Conversation,
        dtype=dtype,
        device=device,
        seed=secrets.randbits(31) if seed is None else seed,  # the same for both sides
        system=system,
        max_new_tokens=max_new_tokens,
        thinking=thinking,
        do_sample=sample,
        repetition_penalty=repetition_penalty,
        assistant_model=assistant_model and load_assistant(assistant_model, dtype, device),
        prompt_lookup_num_tokens=prompt_lookup_num_tokens,
        **given,
    )
    if before is None or judge is None:
        conversation = start(name=model)
        return _converse([conversation], partial(_answer, conversation))
    sides = [start(name=before), start(name=model)]
    _converse(sides, partial(_compare, sides, normfast.ClassifierReward(judge, device=device)))
