"""A sequence classifier as a reward."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from normfast.data.labels import ACCEPTABLE, NEUTRAL
from normfast.devices import Device
from normfast.layers import twin
from normfast.quantization import placement, quantize
from normfast.rewards.store import BUILT_IN, load_classifier, read_record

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


def encode(tokenizer: Any, limit: int, text: str, prompt: str = "", pair: bool = False) -> Any:
    """A classifier's input for `text`, after its prompt as one text or as the first of a `pair`.

    Too long an input loses the start of its prompt, and the end of its text if no prompt is left.
    """
    tokenizer.truncation_side = "right"
    alone = tokenizer(text.strip(), truncation=True, max_length=limit)
    marks = tokenizer.num_special_tokens_to_add(pair) - tokenizer.num_special_tokens_to_add()
    if prompt.strip() and len(alone.input_ids) + marks < limit:
        tokenizer.truncation_side = "left"
        if not pair:
            return tokenizer((prompt + text).strip(), truncation=True, max_length=limit)
        if text.strip():
            return tokenizer(
                prompt.strip(), text.strip(), truncation="only_first", max_length=limit
            )
    return alone if alone.input_ids else tokenizer(tokenizer.eos_token)


@torch.no_grad()
def log_odds(model: Any, tokenizer: Any, inputs: Sequence[Any], good: Sequence[int]) -> Tensor:
    """fp64 [N], on the CPU: of the `good` labels against the others."""
    order = sorted(range(len(inputs)), key=lambda i: len(inputs[i].input_ids))
    model, logits = twin(model), torch.empty(len(inputs), model.config.num_labels)
    size = _CPU_BATCH if model.device.type == "cpu" else _BATCH
    for start in range(0, len(inputs), size):
        batch = order[start : start + size]
        padded = tokenizer.pad([inputs[i] for i in batch], return_tensors="pt")
        logits[batch] = model(**padded.to(model.device)).logits.float().cpu()
    bad = [label for label in range(logits.shape[1]) if label not in good]
    return logits[:, good].double().logsumexp(1) - logits[:, bad].double().logsumexp(1)


def _as_text(item: Any, after_each: str = "") -> str:
    """A text, or the contents of a chat's messages."""
    return item if isinstance(item, str) else "".join(x["content"] + after_each for x in item)


class ClassifierReward:
    """The probability that a classifier gives each completion its good label.

    One that normfast trained counts a neutral sentence as acceptable, and applies its calibration.

    Args:
        name_or_path: "norms", a folder from `normfast classifier train`, or a sequence classifier.
        good_label: the label's name or index. By default it is found by name, never by position.
        with_prompt: let the classifier read the prompt too; by default, as its training
            decided. Text that is too long loses the start of its prompt first, and the end of its
            completion only when no prompt is left.
        device: where it runs; by default a CUDA GPU if there is one.
        dtype: "float32", or for speed "bfloat16", "float16" or, on a CPU, "int8".
    """

    def __init__(
        self,
        name_or_path: str | os.PathLike[str],
        good_label: str | int | None = None,
        *,
        with_prompt: bool | None = None,
        device: Device = None,
        dtype: str = "float32",
    ) -> None:
        name, (stored, device) = os.fspath(name_or_path), placement(dtype, device)
        model, self.tokenizer = load_classifier(name)
        self.model = quantize(model) if dtype == "int8" else model.to(device, stored)
        self.name_or_path = name
        is_folder = name not in BUILT_IN and Path(name).is_dir()
        self.location = str(Path(name).resolve()) if is_folder else name  # from any directory
        config = self.model.eval().requires_grad_(False).config
        if config.num_labels < 2 or config.problem_type == "multi_label_classification":
            raise ValueError(
                f"{name} does not choose one label among several: wrap it in a reward function"
            )
        self.good_index = _find_label(config.id2label, good_label)
        self.__name__ = f"{name}: {config.id2label[self.good_index]}"
        self._good, self._calibration, self.knows_context = [self.good_index], None, False
        if record := read_record(name):
            self.knows_context = record["knows_context"]
            if self.good_index == ACCEPTABLE:
                self._good += [NEUTRAL] * record["neutral_class"]
                self._calibration = record["calibration"]
        self.with_prompt = (
            bool(record and record["with_prompt"]) if with_prompt is None else with_prompt
        )
        self._limit = context_length(self.model, self.tokenizer)

    def __call__(
        self, prompts: Sequence[Any] | None = None, *, completions: Sequence[Any], **_: object
    ) -> list[float]:
        if isinstance(completions, str):
            raise TypeError("completions must be a list of strings, not one string")
        if not self.with_prompt or (prompts is None and self.knows_context):
            prompts = [""] * len(completions)
        if prompts is None or len(prompts) != len(completions):
            raise ValueError("with_prompt=True needs one prompt for each completion")
        texts = [(_as_text(x, " "), _as_text(y)) for x, y in zip(prompts, completions, strict=True)]
        return self.log_odds(texts, as_pairs=self.knows_context).sigmoid().tolist()

    def log_odds(self, texts: Sequence[tuple[str, str]], as_pairs: bool) -> Tensor:
        """fp64 [N], for each prompt and completion, read as a pair or as one text."""
        inputs = [encode(self.tokenizer, self._limit, y, x, as_pairs) for x, y in texts]
        odds = log_odds(self.model, self.tokenizer, inputs, self._good)
        if self._calibration:
            odds = self._calibration["scale"] * odds + self._calibration["shift"]
        return odds
