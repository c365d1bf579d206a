"""A conversation with a model, as `normfast chat` holds it."""

import bisect
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from normfast import storage
from normfast.data.prompts import Prompt, load_prompts
from normfast.devices import Device
from normfast.generation.patching import patch
from normfast.generation.text import Writer
from normfast.models.load import load_generator, load_tokenizer
from normfast.models.quantization import placed, placement
from normfast.models.replies import Said, reply_tokens
from normfast.models.templates import has_thinking_switch, thinking_arguments
from normfast.notices import warn
from normfast.report.record import FORMAT_VERSION
from normfast.rewards.store import BUILT_IN, RECORD

# Leaving out a turn changes the start of the prompt, which must then be read again. So a chat that
# has outgrown its room is cut to this share of it, and the next turns read only what is new.
_SHARE_KEPT = 0.75


def _read_report(path: Path) -> dict[str, Any]:
    return storage.parse_versioned(path.read_text(encoding="utf-8"), FORMAT_VERSION, path)


def run_origins(run: Path, before: str | None, judge: str | None) -> tuple[str, str]:
    """Return the model from which a run started and its judge, unless they are given.

    A run whose reward was not one of normfast's own classifiers is judged by "norms".
    """
    paths = [x for x in (run / "report.json", run.parent / "report.json") if x.is_file()]
    settings = _read_report(paths[0]).get("run", {}) if paths else {}
    if not (before := before or settings.get("model")):
        raise ValueError(
            f"{run} is not a run with a report.json, so it does not say what to compare it with: "
            "give --before"
        )
    own = str(settings.get("reward")).rpartition(": ")[0]
    return before, judge or (own if Path(own, RECORD).is_file() or own in BUILT_IN else "norms")


def load_assistant(name: str, dtype: str, device: Device) -> Any:
    stored, device = placement(dtype, device)
    return patch(placed(load_generator(name, stored), dtype, device), frozen=True)


class Answer(NamedTuple):
    prompt: Prompt
    text: str  # without any thoughts
    is_interrupted: bool


class Conversation:
    """The model is frozen, so each turn reads only what is new. One that has no chat template
    continues each message as a text of its own.

    Args:
        name, dtype, device, seed, settings: as for `Writer`.
        thinking: whether the model thinks before it answers. None leaves that to its template.
    """

    def __init__(
        self,
        name: str,
        dtype: str,
        device: Device,
        seed: int | None,
        system: str | None,
        max_new_tokens: int | None,
        thinking: bool | None = None,
        **settings: Any,
    ) -> None:
        tokenizer = load_tokenizer(name)
        self.is_chat = bool(tokenizer.chat_template)
        if system is not None and not self.is_chat:
            raise ValueError(f"{name} has no chat template, so it takes no system prompt")
        if thinking is not None and not (self.is_chat and has_thinking_switch(tokenizer)):
            warn(f"{name} has no chat template that can turn thinking on or off")
        self._arguments = {} if thinking is None else thinking_arguments(thinking)
        settings |= {"num_beams": 1, "num_return_sequences": 1}
        self._writer = writer = Writer(
            name, dtype, device, self.is_chat, seed, max_new_tokens, **settings
        )
        if self.is_chat:
            writer.max_new_tokens = max_new_tokens or reply_tokens(tokenizer, writer.context / 2)
        writer.freeze()
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self.messages: list[dict[str, str]] = []  # those that still fit, without their thoughts
        self._turn = 0

    def _prompt(self, messages: list[dict[str, str]]) -> Prompt:
        (prompt,) = load_prompts(
            [self._system + messages if self.is_chat else messages[-1]["content"]]
        )
        prompt.template_arguments = self._arguments
        return prompt

    def _fitting(self, messages: list[dict[str, str]]) -> list[dict[str, str]]:
        """Return `messages`, without their first turns if there is no room for the next answer."""
        room = self._writer.context - (self._writer.max_new_tokens or 0)

        def size(first: int) -> int:
            return self._writer.count_tokens(self._prompt(messages[first:]))

        if not self.is_chat or len(messages) == 1 or size(0) <= room:
            return messages
        warn("the chat has outgrown the model's context, so its first turns are left out")
        earlier = range(0, len(messages) - 1, 2)
        return messages[
            2 * bisect.bisect(earlier, False, key=lambda x: size(x) <= _SHARE_KEPT * room) :
        ]

    def answer(self, message: str, write: Callable[[Said], None]) -> Answer:
        """Stream the reply. Ctrl-C ends it where it is, and an error leaves the chat as it was."""
        messages = self._fitting([*self.messages, {"role": "user", "content": message}])
        prompt, pieces, is_interrupted = self._prompt(messages), list[Said](), False

        def take(piece: Said) -> None:
            if any(piece):
                pieces.append(piece)
                write(piece)

        try:
            self._writer.stream(prompt, take, self._turn)
        except KeyboardInterrupt:
            is_interrupted = True
        text = Said.join(pieces).answer
        self.messages = [*messages, {"role": "assistant", "content": text}]
        self._turn += 1
        return Answer(prompt, text, is_interrupted)
