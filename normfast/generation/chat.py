"""A conversation with a model, as `normfast chat` holds it."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from normfast.data.prompts import Prompt, load_prompts
from normfast.devices import Device
from normfast.generation.patching import patch
from normfast.generation.text import Writer
from normfast.models.load import load_generator, load_tokenizer
from normfast.models.quantization import placed, placement
from normfast.notices import warn
from normfast.rewards.store import BUILT_IN, RECORD

_ANSWER_TOKENS, _TEXT_TOKENS = 512, 60


def run_origins(run: Path, before: str | None, judge: str | None) -> tuple[str, str]:
    """Return the model from which a run started and its judge, unless they are given.

    A run whose reward was not one of normfast's own classifiers is judged by "norms".
    """
    paths = [x for x in (run / "report.json", run.parent / "report.json") if x.is_file()]
    settings = json.loads(paths[0].read_text(encoding="utf-8")).get("run", {}) if paths else {}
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
    text: str
    is_interrupted: bool


class Conversation:
    """The model is frozen, so each turn reads only what is new. One that has no chat template
    continues each message as a text of its own.

    Args:
        name, dtype, device, seed, settings: as for `Writer`.
    """

    def __init__(
        self,
        name: str,
        dtype: str,
        device: Device,
        seed: int | None,
        system: str | None,
        max_new_tokens: int | None,
        **settings: Any,
    ) -> None:
        self.is_chat = bool(load_tokenizer(name).chat_template)
        if system is not None and not self.is_chat:
            raise ValueError(f"{name} has no chat template, so it takes no system prompt")
        if max_new_tokens is None:
            max_new_tokens = _ANSWER_TOKENS if self.is_chat else _TEXT_TOKENS
        settings |= {"max_new_tokens": max_new_tokens, "num_beams": 1, "num_return_sequences": 1}
        self._writer = Writer(name, dtype, device, self.is_chat, seed, **settings)
        self._writer.freeze()
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self.messages: list[dict[str, str]] = []
        self._turn = 0

    def _prompt(self, messages: list[dict[str, str]]) -> Prompt:
        """Return the prompt for the last message, without any first turns that no longer fit."""
        if not self.is_chat:
            return load_prompts([messages[-1]["content"]])[0]
        for first in range(0, len(messages), 2):
            if self._writer.fits(prompt := load_prompts([self._system + messages[first:]])[0]):
                break
        if first:
            warn("the chat has outgrown the model's context, so its first turns are left out")
        return prompt

    def answer(self, message: str, write: Callable[[str], None]) -> Answer:
        """Stream the answer. Ctrl-C ends it where it is, and an error leaves the chat as it was."""
        messages = [*self.messages, {"role": "user", "content": message}]
        prompt, parts, is_interrupted = self._prompt(messages), [], False

        def take(text: str) -> None:
            parts.append(text)
            write(text)

        try:
            self._writer.stream(prompt, take, self._turn)
        except KeyboardInterrupt:
            is_interrupted = True
        self.messages = [*messages, {"role": "assistant", "content": "".join(parts)}]
        self._turn += 1
        return Answer(prompt, "".join(parts), is_interrupted)
