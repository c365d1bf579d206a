"""Generating from texts and chats, as `normfast generate` does."""

import base64
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from normfast.arguments import require_integer
from normfast.data.chats import as_written
from normfast.data.prompts import Prompt
from normfast.decoding.stopping import Stop
from normfast.devices import Device
from normfast.generation.generate import generate, generate_seeded
from normfast.generation.patching import patch
from normfast.models.load import load_generator, load_tokenizer
from normfast.models.quantization import placed, placement
from normfast.models.replies import Reply, Said, reply_tokens
from normfast.models.structure import context_length, position_table_size
from normfast.models.tokens import encode_prompts
from normfast.report.progress import track
from normfast.settings import TEXT_TOKENS

# What later tokens may change: part of a character, or a space that a tokenizer's clean-up would
# take from before punctuation, "n't", "'ve" or "'re".
_UNSETTLED = re.compile(r"(?: [ 'nvr]*|\ufffd+)\Z")
_BYTE = re.compile("<0x[0-9A-F]{2}>")  # SentencePiece reads a run of these as a whole


class _Streamer:
    """Writes `decode` of one completion's tokens, each part once no later token can change it."""

    def __init__(
        self, tokenizer: Any, decode: Callable[[list[int]], str], write: Callable[[str], None]
    ) -> None:
        self._tokenizer, self._decode, self._write = tokenizer, decode, write
        self._ids: list[int] = []
        self._past_prompt, self._written = False, 0

    def put(self, tokens: Tensor) -> None:
        if not self._past_prompt:
            self._past_prompt = True
            return
        self._ids += tokens.flatten().tolist()
        last = self._ids[-1]
        piece = self._tokenizer.convert_ids_to_tokens(last)
        if piece and not _BYTE.fullmatch(piece) and last not in self._tokenizer.all_special_ids:
            self._advance(_UNSETTLED.sub("", self._decode(self._ids)))

    def end(self) -> None:
        self._advance(self._decode(self._ids))

    def _advance(self, text: str) -> None:
        if len(text) > self._written:
            self._write(text[self._written :])
            self._written = len(text)


def _as_json(value: Any) -> str:
    """Return a cell that JSON has no type for: bytes in base64, and others, like dates, as text."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _record(prompt: Prompt, written: dict[str, Any]) -> dict[str, Any]:
    """Return a prompt's row, followed by what was `written`.

    A column that has one of those names is renamed `prompt/<name>`, as in `samples.csv`.
    """
    row = {f"prompt/{k}" if k in written else k: as_written(x) for k, x in prompt.row.items()}
    if not (prompt.messages and row):
        row = {"prompt": prompt.messages or prompt} | row
    return dict(json.loads(json.dumps(row | written, default=_as_json)))


class Writer:
    """Completes prompts. `settings` are those of `generate`, and None leaves the model's own.

    Attributes:
        max_new_tokens: if None, it is chosen for the first prompts that are given.
    """

    def __init__(
        self,
        name: str,
        dtype: str,
        device: Device,
        chat: bool,
        seed: int | None,
        max_new_tokens: int | None,
        **settings: Any,
    ) -> None:
        stored, device = placement(dtype, device)
        model = load_generator(name, stored)
        self._seq2seq = model.config.is_encoder_decoder
        self._model = placed(model, dtype, device)
        tokenizer = self._tokenizer = load_tokenizer(name)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.padding_side = "right" if self._seq2seq else "left"
        self._positions = position_table_size(model) or math.inf
        self.context = context_length(model) or math.inf
        self._chat, self._seed, self.max_new_tokens = chat, seed, max_new_tokens
        self._decode: Callable[[list[int]], str] = (
            partial(tokenizer.decode, skip_special_tokens=True)
            if self._seq2seq
            else Stop(tokenizer, (), 0).decode
        )
        self._settings = {key: value for key, value in settings.items() if value is not None}
        self._settings |= {"pad_token_id": tokenizer.pad_token_id, "tokenizer": tokenizer}
        if "critics" in self._settings:  # loaded once, and not for each batch
            from normfast.critics.committee import Committee

            self._settings["critics"] = Committee(settings["critics"], tokenizer, device=device)

    def freeze(self) -> None:
        """Keep what has been read, so that a later prompt which begins with it costs less."""
        patch(self._model, frozen=True)

    def count_tokens(self, prompt: Prompt) -> int:
        return len(encode_prompts(self._model, self._tokenizer, [prompt])[0])

    def _setting(self, name: str) -> Any:
        return self._settings.get(name, getattr(self._model.generation_config, name))

    @property
    def can_stream(self) -> bool:
        return "critics" not in self._settings and all(
            (self._setting(name) or 1) == 1 for name in ("num_beams", "num_return_sequences")
        )

    def _encode(self, prompts: Sequence[str]) -> tuple[list[Prompt], list[list[int]]]:
        """Return the prompts as the model gets them, and their tokens, or refuse a long one."""
        rows = [Prompt.of(x).as_chat() if self._chat else Prompt.of(x) for x in prompts]
        encoded = encode_prompts(self._model, self._tokenizer, rows)
        for row, ids in zip(rows, encoded, strict=True):
            if len(ids) > self._positions:
                raise ValueError(
                    f"{row.where}: the prompt has {len(ids)} tokens, and the model has only "
                    f"{self._positions} positions"
                )
        if self.max_new_tokens is None:
            room = self._positions - max(map(len, encoded))
            self.max_new_tokens = reply_tokens(self._tokenizer, room) if self._chat else TEXT_TOKENS
        return rows, encoded

    def _complete(self, prompts: Sequence[list[int]], first: int, **extra: Any) -> list[list[int]]:
        inputs = self._tokenizer.pad(
            {"input_ids": list(prompts)},
            return_attention_mask=True,
            return_tensors="pt",
            verbose=False,
        ).to(self._model.device)
        run = partial(generate, self._model)
        if self._seed is not None and self._setting("do_sample"):
            run = partial(generate_seeded, self._model, self._seed, first)
        sequences = run(**inputs, max_new_tokens=self.max_new_tokens, **self._settings, **extra)
        return list(sequences[:, 1 if self._seq2seq else inputs.input_ids.shape[1] :].tolist())

    def stream(self, prompt: str, write: Callable[[Said], None], index: int = 0) -> None:
        """Write one completion as it comes. Each `index` has its own seed."""
        (row,), (ids,) = self._encode([prompt])
        if not self._chat:
            streamer = _Streamer(self._tokenizer, self._decode, lambda x: write(Said(answer=x)))
            self._complete([ids], index, streamer=streamer)
            return
        reply = Reply(self._tokenizer, row, ids)
        streamer = _Streamer(self._tokenizer, reply.decode, lambda text: write(reply.feed(text)))
        self._complete([ids], index, streamer=streamer)
        write(reply.close())

    def _written(self, prompt: Prompt, prompt_ids: list[int], ids: list[int]) -> dict[str, Any]:
        """Return the `completion`, and a chat's `reasoning_content` and `tool_calls`, if any."""
        if not self._chat:
            return {"completion": self._decode(ids)}
        while len(ids) > 1 and ids[-1] == self._tokenizer.pad_token_id:
            ids = ids[:-1]
        reply = Reply(self._tokenizer, prompt, prompt_ids)
        (thoughts, answer), message = reply.read(ids), reply.message(ids)
        others = {"reasoning_content": thoughts, "tool_calls": message.get("tool_calls")}
        completion = message["content"] if others["tool_calls"] else answer
        return {"completion": completion} | {key: x for key, x in others.items() if x}

    def records(
        self, prompts: Sequence[str], batch_size: int, progress: bool = False
    ) -> Iterator[dict[str, Any]]:
        """Yield each prompt's row with each of its completions, in order."""
        require_integer("batch_size", batch_size, 1)
        (rows, encoded), starts = self._encode(prompts), range(0, len(prompts), batch_size)
        # A row may run past the model's last position, unless it ends first. So that this cannot
        # cost the work on all the others, the batches in which it might go first.
        room = math.inf if self._seq2seq else self._positions + 1 - (self.max_new_tokens or 0)
        done = {}
        for first in starts:
            batch = encoded[first : first + batch_size]
            if len(longest := max(batch, key=len)) > room:
                try:
                    done[first] = self._complete(batch, first)
                except (ValueError, IndexError) as error:
                    where = rows[first + batch.index(longest)].where
                    raise ValueError(f"{where}, of {len(longest)} tokens: {error}") from error
        for first in track(starts, "Generating", progress):
            batch = encoded[first : first + batch_size]
            completions = done.pop(first, None) or self._complete(batch, first)
            for number, ids in enumerate(completions):
                i = first + number * len(batch) // len(completions)
                yield _record(Prompt.of(prompts[i]), self._written(rows[i], encoded[i], ids))
