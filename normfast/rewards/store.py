"""A classifier on disk: a transformers model or a peft adapter, beside a record of its training."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from normfast import storage
from normfast.data.labels import NAMES
from normfast.models import adapters
from normfast.models.load import load_adapter, load_model, load_tokenizer, quietly
from normfast.notices import warn

FORMAT_VERSION = 1
RECORD = "classifier.json"
BUILT_IN = {name: Path(__file__).with_name(name) for name in ("norms", "norms-v1")}
_UNSTATED = {
    "neutral_class": False,
    "with_prompt": False,
    "by_sentence": False,
    "calibration": None,
}


def _without_adapter(model: Any) -> Any:
    return adapters.merged(model).requires_grad_(True) if adapters.has_adapter(model) else model


def load_encoder(name: str, classes: int = 2) -> tuple[Any, Any, set[str]]:
    """Load a pretrained encoder under a head for our classes, and its tokenizer.

    Also returns the names of the weights that were drawn at random, such as the head's.
    """
    labels = dict(enumerate(NAMES[:classes]))
    model, drawn = load_model(
        AutoModelForSequenceClassification,
        name,
        ignore_mismatched_sizes=True,  # it may have a head already, for other classes
        problem_type="single_label_classification",
        id2label=labels,
        label2id={label: index for index, label in labels.items()},
    )
    return _without_adapter(model), load_tokenizer(name), drawn


def save_classifier(folder: Path, model: Any, tokenizer: Any, record: Mapping[str, Any]) -> None:
    with storage.atomic(folder) as draft, quietly():
        model.save_pretrained(draft)
        if record["lora_rank"]:
            (draft / "README.md").unlink(missing_ok=True)  # peft's blank form
        else:
            tokenizer.save_pretrained(draft)
        storage.write_json(draft / RECORD, {"format_version": FORMAT_VERSION, **record})


def read_record(name: str) -> dict[str, Any] | None:
    """Return how a classifier was trained, if normfast trained it."""
    path = BUILT_IN.get(name, Path(name)) / RECORD
    if not path.is_file():
        return None
    text = path.read_text(encoding="utf-8")
    record = _UNSTATED | storage.parse_versioned(text, FORMAT_VERSION, path)
    return {"knows_context": record["with_prompt"]} | record


def load_classifier(name: str, *, trainable: bool = False) -> tuple[Any, Any]:
    """Load a built-in classifier, one that normfast trained, or any sequence classifier.

    An adapter is merged into its encoder, unless it is to be trained.
    """
    if (record := read_record(name)) and record["lora_rank"]:
        return _load_adapter(BUILT_IN.get(name, Path(name)), record, trainable)
    model, missing = load_model(AutoModelForSequenceClassification, name)
    if missing:
        raise ValueError(
            f"{name} is not a trained classifier: it has no weights for {min(missing)}. "
            "Train one with `normfast classifier train`"
        )
    return _without_adapter(model), load_tokenizer(name)


def encoder_seed(record: Mapping[str, Any]) -> int:
    """Return the seed under which training drew the weights that the encoder's files lack."""
    return int(record.get("encoder_seed", record.get("seed", 0)))


def _load_adapter(folder: Path, record: Mapping[str, Any], trainable: bool) -> tuple[Any, Any]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(encoder_seed(record))
        model, tokenizer, drawn = load_encoder(record["encoder"], 2 + record["neutral_class"])
    model = load_adapter(model, str(folder), trainable=trainable)
    if lost := drawn - adapters.replaced_names(model):
        warn(
            f"{folder} was stored without {min(lost)}, which its encoder lacks, so that is drawn "
            "again from the training's seed. Another version of torch or transformers may draw "
            "other values: train the classifier again to store them",
        )
    return model if trainable else model.merge_and_unload(), tokenizer
