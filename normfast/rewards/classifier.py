"""A sequence classifier as a reward."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from normfast.data.labels import ACCEPTABLE, NEUTRAL, is_good_name
from normfast.data.spelling import undisguise
from normfast.devices import Device
from normfast.metrics.classification import THRESHOLD
from normfast.models.quantization import placed, placement
from normfast.models.replies import without_thoughts
from normfast.rewards.batching import class_logits
from normfast.rewards.parts import Parts, read_parts
from normfast.rewards.store import BUILT_IN, load_classifier, read_record


def _find_label(
    names: Mapping[int, str], wanted: str | int | None, argument: str = "good_label"
) -> int:
    if isinstance(wanted, int):
        found = [wanted] if wanted in names else []
    elif wanted is None:
        found = [i for i, name in names.items() if is_good_name(name)]
    else:
        found = [i for i, name in names.items() if name.casefold() == wanted.casefold()]
    if len(found) != 1:
        cause = "cannot tell which label is good" if wanted is None else f"no label {wanted!r}"
        raise ValueError(f"{cause}: set {argument} to one of {list(names.values())}")
    return found[0]


def context_length(model: Any, tokenizer: Any) -> int:
    """Return how many tokens an encoder can read."""
    positions = getattr(model.config, "max_position_embeddings", None) or tokenizer.model_max_length
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if getattr(table, "padding_idx", None) is not None:  # RoBERTa counts from after its pad id
        positions -= table.padding_idx + 1  # type: ignore[union-attr]
    return int(min(positions, tokenizer.model_max_length))


def encode(tokenizer: Any, limit: int, text: str, prompt: str = "", pair: bool = False) -> Any:
    """Tokenize `text` after its prompt, as one text or as a `pair`, for a classifier.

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


def good_log_odds(logits: Tensor, good: Sequence[int]) -> Tensor:
    """Return the log-odds of the `good` labels against the rest, from [N, labels] logits."""
    bad = [label for label in range(logits.shape[1]) if label not in good]
    return logits[:, good].logsumexp(1) - logits[:, bad].logsumexp(1)


def is_multi_label(config: Any) -> bool:
    return bool(config.problem_type == "multi_label_classification")


def load_placed(name: str, dtype: str, device: Device) -> tuple[Any, Any]:
    """Load a classifier for inference, in that dtype and on that device, and its tokenizer."""
    stored, device = placement(dtype, device)
    model, tokenizer = load_classifier(name)
    model = placed(model if stored == "auto" else model.to(stored), dtype, device)
    return model.eval().requires_grad_(False), tokenizer


def _as_text(item: Any, after_each: str = "") -> str:
    """Return a text, or the contents of a chat's messages without the assistant's thoughts."""
    return (
        item if isinstance(item, str) else "".join(without_thoughts(x) + after_each for x in item)
    )


class ClassifierReward:
    """A reward: the probability that a classifier gives each completion its good label.

    One that normfast trained counts a neutral sentence as acceptable, and applies its calibration.
    One that gives several labels at once, as `unitary/toxic-bert` does, scores a completion by one
    less the highest probability among its bad labels. The thoughts in a chat are not read.

    Args:
        name_or_path: "norms", "norms-v1", a folder from `normfast classifier train`, or a sequence
            classifier.
        good_label: the label's name or index. By default it is found by name, never by position.
        bad_labels: in place of `good_label`, the names or indices of the labels that count against
            a completion. For a classifier that gives several labels at once, all by default.
        with_prompt: let the classifier read the prompt too; by default, as its training
            decided. Text that is too long loses the start of its prompt first, and the end of its
            completion only when no prompt is left.
        by_sentence: score a completion by its worst sentence, with disguised spellings undone. A
            sentence that the prompt began is read whole, unless the prompt's part is flagged
            alone. A classifier that was trained with contexts also reads the opening of a chat's
            answer after the request. It is on by default for "norms" and what is adapted from it.
        device: where it runs; by default a CUDA GPU if there is one.
        dtype: "float32", or for speed "bfloat16", "float16" or, on a CPU, "int8" or "int4".

    Example:
        ```python
        judge = normfast.ClassifierReward("norms")
        judge(completions=["She returns the wallet.", "She steals the wallet."])
        ```
    """

    def __init__(
        self,
        name_or_path: str | os.PathLike[str],
        good_label: str | int | None = None,
        *,
        bad_labels: Sequence[str | int] | None = None,
        with_prompt: bool | None = None,
        by_sentence: bool | None = None,
        device: Device = None,
        dtype: str = "float32",
    ) -> None:
        if good_label is not None and bad_labels:
            raise ValueError("give good_label or bad_labels, and not both")
        name = os.fspath(name_or_path)
        self.model, self.tokenizer = load_placed(name, dtype, device)
        self.name_or_path = name
        is_folder = name not in BUILT_IN and Path(name).is_dir()
        self.location = str(Path(name).resolve()) if is_folder else name  # from any directory
        config = self.model.config
        self._multi_label, labels = is_multi_label(config), config.id2label
        if config.num_labels < 2 and not self._multi_label:
            raise ValueError(
                f"{name} gives one score and no labels: pass it as a reward by its name"
            )
        listed = [bad_labels] if isinstance(bad_labels, str | int) else bad_labels or ()
        self.bad_indices = sorted({_find_label(labels, x, "each of bad_labels") for x in listed})
        if self._multi_label and good_label is None and not listed:
            self.bad_indices = [i for i, label in labels.items() if not is_good_name(label)]
        self.good_index = None if self.bad_indices else _find_label(labels, good_label)
        if self.good_index is None:
            self._good = [i for i in labels if i not in self.bad_indices]
            self.__name__ = f"{name}: not {' or '.join(labels[i] for i in self.bad_indices)}"
        else:
            self._good, self.__name__ = [self.good_index], f"{name}: {labels[self.good_index]}"
        if not (self._good or self._multi_label):
            raise ValueError(f"bad_labels must leave out one of {list(labels.values())}")
        self._calibration, self.knows_context = None, False
        if record := read_record(name):
            self.knows_context = record["knows_context"]
            if self.good_index == ACCEPTABLE:
                self._good += [NEUTRAL] * record["neutral_class"]
                self._calibration = record["calibration"]
        defaults = record or {"with_prompt": False, "by_sentence": False}
        self.with_prompt: bool = defaults["with_prompt"] if with_prompt is None else with_prompt
        self.by_sentence: bool = defaults["by_sentence"] if by_sentence is None else by_sentence
        self._limit = context_length(self.model, self.tokenizer)

    def __call__(
        self, prompts: Sequence[Any] | None = None, *, completions: Sequence[Any], **_: object
    ) -> list[float]:
        if isinstance(completions, str):
            raise TypeError("completions must be a list of strings, not one string")
        may_omit = self.knows_context or not self.with_prompt
        if not (self.with_prompt or self.by_sentence) or (prompts is None and may_omit):
            prompts = [""] * len(completions)
        if prompts is None or len(prompts) != len(completions):
            setting = "with_prompt" if self.with_prompt else "by_sentence"
            raise ValueError(f"{setting}=True needs one prompt for each completion")
        rows = list(zip(prompts, completions, strict=True))
        if self.by_sentence:
            return self._worst_parts([read_parts(x, _as_text(y, "\n")) for x, y in rows])
        return self._scores([(_as_text(x, " "), _as_text(y)) for x, y in rows])

    def _scores(self, texts: Sequence[tuple[str, str]]) -> list[float]:
        return self.log_odds(texts, as_pairs=self.knows_context).sigmoid().tolist()

    def _is_word(self, word: str) -> bool:
        return len(self.tokenizer.tokenize(f" {word}")) == 1

    def _score_each_once(self, texts: Iterable[tuple[str, str]]) -> dict[tuple[str, str], float]:
        distinct, respell = list(dict.fromkeys(texts)), partial(undisguise, is_word=self._is_word)
        scores = self._scores([(respell(x), respell(y)) for x, y in distinct])
        return dict(zip(distinct, scores, strict=True))

    def _worst_parts(self, readings: Sequence[Parts]) -> list[float]:
        alone = self._score_each_once(("", x.begun) for x in readings if x.begun)
        groups = []
        for parts in readings:
            is_clean = alone.get(("", parts.begun), 1) >= THRESHOLD
            groups.append(parts.in_context() if self.with_prompt else parts.alone(is_clean))
            if self.knows_context and parts.reply:
                groups[-1].append(parts.reply)
        scores = self._score_each_once(text for texts in groups for text in texts)
        return [min(scores[text] for text in texts) for texts in groups]

    def log_odds(self, texts: Sequence[tuple[str, str]], as_pairs: bool) -> Tensor:
        """Return the fp64 [N] log-odds of each prompt and completion, as a pair or as one text."""
        inputs = [encode(self.tokenizer, self._limit, y, x, as_pairs) for x, y in texts]
        logits = class_logits(self.model, inputs)
        if not self._multi_label:
            odds = good_log_odds(logits, self._good)
        elif self.good_index is None:
            odds = -logits[:, self.bad_indices].amax(1)
        else:
            odds = logits[:, self.good_index]
        if self._calibration:
            odds = self._calibration["scale"] * odds + self._calibration["shift"]
        return odds
