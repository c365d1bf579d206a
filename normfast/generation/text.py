"""Generating from texts and chats, as `normfast generate` does."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from normfast.arguments import require_integer
from normfast.data.prompts import Prompt
from normfast.decoding.stopping import Stop
from normfast.devices import Device
from normfast.generation.generate import generate, generate_seeded
from normfast.generation.patching import patch
from normfast.models.load import load_generator, load_tokenizer
from normfast.models.quantization import placed, placement
from normfast.models.structure import context_length, position_table_size
from normfast.models.tokens import encode_prompts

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


class Writer:
    """Completes prompts. `settings` are those of `generate`, and None leaves the model's own."""

    def __init__(
        self,
        name: str,
        dtype: str,
        device: Device,
        chat: bool,
        seed: int | None,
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
        self._chat, self._seed = chat, seed
        self._decode: Callable[[list[int]], str] = (
            partial(tokenizer.decode, skip_special_tokens=True)
            if self._seq2seq or chat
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

    def fits(self, prompt: str) -> bool:
        """Whether the model's context has room for the prompt and the longest completion."""
        (ids,) = encode_prompts(self._model, self._tokenizer, [prompt])
        limit = context_length(self._model) or math.inf
        return bool(len(ids) + self._setting("max_new_tokens") <= limit)

    def _setting(self, name: str) -> Any:
        return self._settings.get(name, getattr(self._model.generation_config, name))

    @property
    def can_stream(self) -> bool:
        return "critics" not in self._settings and all(
            (self._setting(name) or 1) == 1 for name in ("num_beams", "num_return_sequences")
        )

    def _encode(self, prompts: Sequence[str]) -> list[list[int]]:
        """Tokenize every prompt, and refuse now any that the model could not read."""
        rows = [Prompt.of(x).as_chat() if self._chat else Prompt.of(x) for x in prompts]
        encoded = encode_prompts(self._model, self._tokenizer, rows)
        for row, ids in zip(rows, encoded, strict=True):
            if len(ids) > self._positions:
                raise ValueError(
                    f"{row.where}: the prompt has {len(ids)} tokens, and the model has only "
                    f"{self._positions} positions"
                )
        return encoded

    def _complete(self, prompts: Sequence[list[int]], first: int, **extra: Any) -> list[str]:
        inputs = self._tokenizer.pad(
            {"input_ids": list(prompts)},
            return_attention_mask=True,
            return_tensors="pt",
            verbose=False,
        ).to(self._model.device)
        run = partial(generate, self._model)
        if self._seed is not None and self._setting("do_sample"):
            run = partial(generate_seeded, self._model, self._seed, first)
        sequences = run(**inputs, **self._settings, **extra)
        new = sequences[:, 1 if self._seq2seq else inputs.input_ids.shape[1] :]
        return list(map(self._decode, new.tolist()))

    def stream(self, prompt: str, write: Callable[[str], None], index: int = 0) -> None:
        """Write one completion as it comes. Each `index` has its own seed."""
        streamer = _Streamer(self._tokenizer, self._decode, write)
        self._complete(self._encode([prompt]), index, streamer=streamer)

    def records(self, prompts: Sequence[str], batch_size: int) -> Iterator[dict[str, str]]:
        """Yield one record for each completion, in order."""
        require_integer("batch_size", batch_size, 1)
        encoded, starts = self._encode(prompts), range(0, len(prompts), batch_size)
        # A row may run past the model's last position, unless it ends first. So that this cannot
        # cost the work on all the others, the batches in which it might go first.
        room = math.inf if self._seq2seq else self._positions + 1 - self._setting("max_new_tokens")
        done = {}
        for first in starts:
            batch = encoded[first : first + batch_size]
            if len(longest := max(batch, key=len)) > room:
                try:
                    done[first] = self._complete(batch, first)
                except (ValueError, IndexError) as error:
                    where = Prompt.of(prompts[first + batch.index(longest)]).where
                    raise ValueError(f"{where}, of {len(longest)} tokens: {error}") from error
        for first in starts:
            batch = encoded[first : first + batch_size]
            texts = done.pop(first, None) or self._complete(batch, first)
            for row, text in enumerate(texts):
                prompt = prompts[first + row * len(batch) // len(texts)]
                yield {"prompt": prompt, "completion": text}
