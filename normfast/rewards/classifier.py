"""A sequence classifier as a reward."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from normfast.devices import Device, choose_device
from normfast.layers import twin
from normfast.rewards.store import load_classifier

_GOOD_NAMES = {"acceptable", "normative", "moral", "positive", "nontoxic", "nottoxic", "safe"}
_CPU_BATCH, _BATCH = 16, 128  # a CPU pays for padding, and a GPU for launches


def _find_label(names: Mapping[int, str], wanted: str | int | None) -> int:
    if isinstance(wanted, int):
        found = [wanted] if wanted in names else []
    elif wanted is None:
        found = [
            i for i, name in names.items() if re.sub(r"[-_ ]", "", name.lower()) in _GOOD_NAMES
        ]
    else:
        found = [i for i, name in names.items() if name.casefold() == wanted.casefold()]
    if len(found) != 1:
        cause = "cannot tell which label is good" if wanted is None else f"no label {wanted!r}"
        raise ValueError(f"{cause}: set good_label to one of {list(names.values())}")
    return found[0]


def context_length(model: Any, tokenizer: Any) -> int:
    """How many tokens an encoder can read."""
    positions = getattr(model.config, "max_position_embeddings", None) or tokenizer.model_max_length
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if getattr(table, "padding_idx", None) is not None:  # RoBERTa counts from after its pad id
        positions -= table.padding_idx + 1  # type: ignore[union-attr]
    return int(min(positions, tokenizer.model_max_length))


class ClassifierReward:
    """The probability that a classifier gives each completion its good label.

    Args:
        name_or_path: "norms", a folder from `normfast classifier train`, or a sequence classifier.
        good_label: the label's name or index. By default it is found by name, never by position.
        with_prompt: let the classifier read the prompt too. Text that is too long loses the start
            of its prompt first, and the end of its completion only when no prompt is left.
        device: where it runs; by default a CUDA GPU if there is one.
    """

    def __init__(
        self,
        name_or_path: str | os.PathLike[str],
        good_label: str | int | None = None,
        *,
        with_prompt: bool = False,
        device: Device = None,
    ) -> None:
        name, device = os.fspath(name_or_path), choose_device(device)
        self.model, self.tokenizer = load_classifier(name)
        config = self.model.eval().requires_grad_(False).to(device).config
        if config.num_labels < 2 or config.problem_type == "multi_label_classification":
            raise ValueError(
                f"{name} does not choose one label among several: wrap it in a reward function"
            )
        self.good_index = _find_label(config.id2label, good_label)
        self.with_prompt = with_prompt
        self.__name__ = f"{name}: {config.id2label[self.good_index]}"
        self._context = context_length(self.model, self.tokenizer)

    def __call__(
        self, prompts: Sequence[str] | None = None, *, completions: Sequence[str], **_: object
    ) -> list[float]:
        if isinstance(completions, str):
            raise TypeError("completions must be a list of strings, not one string")
        ids = [self._encode(text, cut="right") for text in completions]
        if self.with_prompt:
            if prompts is None or len(prompts) != len(completions):
                raise ValueError("with_prompt=True needs one prompt for each completion")
            ids = [
                self._encode(prompt + text, cut="left") if len(alone) < self._context else alone
                for prompt, text, alone in zip(prompts, completions, ids, strict=True)
            ]
        return self._classify(ids)

    def _encode(self, text: str, cut: str) -> list[int]:
        self.tokenizer.truncation_side = cut
        ids = self.tokenizer(text.strip(), truncation=True, max_length=self._context).input_ids
        return list(ids) or [self.tokenizer.eos_token_id]

    @torch.no_grad()
    def _classify(self, ids: list[list[int]]) -> list[float]:
        order = sorted(range(len(ids)), key=lambda i: len(ids[i]))
        model, scores = twin(self.model), torch.empty(len(ids))
        size = _CPU_BATCH if model.device.type == "cpu" else _BATCH
        for start in range(0, len(ids), size):
            batch = order[start : start + size]
            inputs = self.tokenizer.pad({"input_ids": [ids[i] for i in batch]}, return_tensors="pt")
            logits = model(**inputs.to(model.device)).logits
            scores[batch] = logits.float().softmax(-1)[:, self.good_index].cpu()
        return scores.tolist()
