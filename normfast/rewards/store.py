"""A classifier on disk: a transformers model or a peft adapter, beside a record of its training."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from normfast import pretrained, storage
from normfast.data.labels import NAMES

FORMAT_VERSION = 1
RECORD = "classifier.json"
BUILT_IN = {"norms": Path(__file__).with_name("norms")}
_UNSTATED = {"neutral_class": False, "with_prompt": False, "calibration": None}


def load_encoder(name: str, classes: int = 2) -> tuple[Any, Any]:
    """A pretrained encoder under a head for our classes, and its tokenizer."""
    labels = dict(enumerate(NAMES[:classes]))
    model, _ = pretrained.load_model(
        AutoModelForSequenceClassification,
        name,
        ignore_mismatched_sizes=True,  # it may have a head already, for other classes
        problem_type="single_label_classification",
        id2label=labels,
        label2id={label: index for index, label in labels.items()},
    )
    return model, pretrained.load_tokenizer(name)


def save_classifier(folder: Path, model: Any, tokenizer: Any, record: Mapping[str, Any]) -> None:
    with storage.atomic(folder) as draft, pretrained.quietly():
        model.save_pretrained(draft)
        if record["lora_rank"]:
            (draft / "README.md").unlink(missing_ok=True)  # peft's blank form
        else:
            tokenizer.save_pretrained(draft)
        storage.write_json(draft / RECORD, {"format_version": FORMAT_VERSION, **record})


def read_record(name: str) -> dict[str, Any] | None:
    """How a classifier was trained, if normfast trained it."""
    path = BUILT_IN.get(name, Path(name)) / RECORD
    if not path.is_file():
        return None
    text = path.read_text(encoding="utf-8")
    record = _UNSTATED | storage.parse_versioned(text, FORMAT_VERSION, path)
    return {"knows_context": record["with_prompt"]} | record


def load_classifier(name: str, *, trainable: bool = False) -> tuple[Any, Any]:
    """A built-in classifier, one that normfast trained, or any sequence classifier.

    An adapter is merged into its encoder, unless it is to be trained.
    """
    if (record := read_record(name)) and record["lora_rank"]:
        return _load_adapter(BUILT_IN.get(name, Path(name)), record, trainable)
    model, missing = pretrained.load_model(AutoModelForSequenceClassification, name)
    if missing:
        raise ValueError(
            f"{name} is not a trained classifier: it has no weights for {min(missing)}. "
            "Train one with `normfast classifier train`"
        )
    return model, pretrained.load_tokenizer(name)


def _load_adapter(folder: Path, record: Mapping[str, Any], trainable: bool) -> tuple[Any, Any]:
    from peft import PeftModel

    if not (folder / "adapter_model.safetensors").is_file():  # peft would try a pickle next
        raise FileNotFoundError(f"{folder} has no adapter_model.safetensors")
    with torch.random.fork_rng(devices=[]):  # the head and adapter are drawn, then overwritten
        model, tokenizer = load_encoder(record["encoder"], 2 + record["neutral_class"])
        model = PeftModel.from_pretrained(model, folder, is_trainable=trainable, torch_device="cpu")
    return model if trainable else model.merge_and_unload(), tokenizer
