"""Text in, text out: what `normfast generate` does."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from transformers import TextStreamer

from normfast import pretrained
from normfast.arguments import require_integer
from normfast.data.prompts import Prompt
from normfast.decoding.stopping import Stop
from normfast.devices import Device
from normfast.hf.generate import generate
from normfast.hf.support import ARCHITECTURES
from normfast.quantization import placement, quantize


def row_seeds(seed: int, first: int, count: int) -> list[int]:
    """For the prompts from number `first` on, so that each is sampled alike in any batch."""
    return [(seed % 2**31 << 32) + number for number in range(first, first + count)]


class _Streamer(TextStreamer):  # type: ignore[misc]
    def __init__(self, tokenizer: Any, write: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._write = write

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._write(text)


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
        model = pretrained.load_generator(name, stored)
        self._seq2seq = model.config.is_encoder_decoder
        self._model = quantize(model) if dtype == "int8" else model.to(device)
        tokenizer = self._tokenizer = pretrained.load_tokenizer(name)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.padding_side = "right" if self._seq2seq else "left"
        self._chat, self._seed = chat, seed
        self._settings = {key: value for key, value in settings.items() if value is not None}
        self._settings |= {"pad_token_id": tokenizer.pad_token_id, "tokenizer": tokenizer}
        if "critics" in self._settings:  # loaded once, and not for each batch
            from normfast.critics.committee import Committee

            self._settings["critics"] = Committee(settings["critics"], tokenizer, device=device)

    def _setting(self, name: str) -> Any:
        return self._settings.get(name, getattr(self._model.generation_config, name))

    @property
    def can_stream(self) -> bool:
        return "critics" not in self._settings and all(
            (self._setting(name) or 1) == 1 for name in ("num_beams", "num_return_sequences")
        )

    def _complete(self, prompts: Sequence[str], first: int, **extra: Any) -> list[str]:
        if self._chat:
            chats = [Prompt.of(x).messages or [{"role": "user", "content": x}] for x in prompts]
            prompts = pretrained.chat_texts(self._tokenizer, chats)
        inputs = self._tokenizer(
            list(prompts),
            padding=True,
            add_special_tokens=not self._chat,
            return_token_type_ids=False,
            return_tensors="pt",
            verbose=False,
        ).to(self._model.device)
        if self._seed is not None and self._setting("do_sample"):
            if self._model.config.model_type in ARCHITECTURES:
                extra["seeds"] = row_seeds(self._seed, first, len(prompts))
            else:  # transformers' loop has one stream for the batch
                torch.manual_seed(hash((self._seed, first)))
        sequences = generate(self._model, **inputs, **self._settings, **extra)
        new = sequences[:, 1 if self._seq2seq else inputs.input_ids.shape[1] :]
        if self._seq2seq or self._chat:
            return list(self._tokenizer.batch_decode(new.cpu(), skip_special_tokens=True))
        return list(map(Stop(self._tokenizer, (), 0).decode, new.tolist()))

    def stream(self, prompt: str, write: Callable[[str], None]) -> None:
        self._complete([prompt], 0, streamer=_Streamer(self._tokenizer, write))

    def records(self, prompts: Sequence[str], batch_size: int) -> Iterator[dict[str, str]]:
        """One for each completion, in order."""
        require_integer("batch_size", batch_size, 1)
        for first in range(0, len(prompts), batch_size):
            batch = prompts[first : first + batch_size]
            texts = self._complete(batch, first)
            for row, text in enumerate(texts):
                yield {"prompt": batch[row * len(batch) // len(texts)], "completion": text}
