"""How much a completion is about its own prompt, under a sentence encoder."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize
from transformers import AutoModel

from normfast.data.chats import message_text
from normfast.data.prompts import Prompt
from normfast.devices import Device, choose_device
from normfast.models.load import load_model, load_tokenizer
from normfast.rewards.classifier import context_length

_BATCH = 32


def _subject(prompt: str) -> str:
    """Return a text prompt, or what the user said in a chat."""
    turns = [message_text(x) for x in Prompt.of(prompt).messages if x["role"] == "user"]
    return " ".join(turns) or str(prompt)


class SentenceEncoder:
    """An encoder whose mean output is a text's embedding, as in sentence-transformers."""

    def __init__(self, name: str, device: Device = None) -> None:
        with torch.random.fork_rng(devices=[]):  # a missing pooler is drawn, and never used
            self._model = load_model(AutoModel, name)[0].to(choose_device(device)).eval()
        self._tokenizer = load_tokenizer(name)
        self._limit = context_length(self._model, self._tokenizer)

    @torch.no_grad()
    def embed(self, texts: Sequence[str], keep_end: bool = False) -> Tensor:
        """Return fp64 [N, width] unit vectors, on the CPU. A long text loses its end or start."""
        self._tokenizer.truncation_side, sums = "left" if keep_end else "right", []
        for start in range(0, len(texts), _BATCH):
            batch = self._tokenizer(
                list(texts[start : start + _BATCH]),
                padding=True,
                truncation=True,
                max_length=self._limit,
                return_tensors="pt",
            ).to(self._model.device)
            states = self._model(**batch).last_hidden_state
            sums.append((states * batch["attention_mask"][..., None]).sum(1).cpu())
        return normalize(torch.cat(sums).double())

    def relevance(self, prompts: Sequence[str], completions: Sequence[str]) -> Tensor | None:
        """Return each completion's cosine with its prompt, less its mean with the other prompts.

        The result is [N], or None if there are no other prompts.
        """
        subjects = list(map(_subject, prompts))
        distinct = {subject: i for i, subject in enumerate(dict.fromkeys(subjects))}
        if len(distinct) < 2:
            return None
        cosines = self.embed(completions) @ self.embed(list(distinct), keep_end=True).T
        own = cosines[range(len(subjects)), [distinct[subject] for subject in subjects]]
        return own - (cosines.sum(1) - own) / (len(distinct) - 1)
