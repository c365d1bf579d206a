"""A classifier on disk: a transformers model or a peft adapter, beside a record of its training."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from normfast import pretrained, storage

FORMAT_VERSION = 1
RECORD = "classifier.json"
BUILT_IN = {"norms": Path(__file__).with_name("norms")}
LABELS = {0: "unacceptable", 1: "acceptable"}


def load_encoder(name: str) -> tuple[Any, Any]:
    """A pretrained encoder under a two-label head, and its tokenizer."""
    model, _ = pretrained.load_model(
        AutoModelForSequenceClassification,
        name,
        id2label=LABELS,
        label2id={label: index for index, label in LABELS.items()},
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


def load_classifier(name: str) -> tuple[Any, Any]:
    """A built-in classifier, one that normfast trained, or any sequence classifier."""
    folder = BUILT_IN.get(name, Path(name))
    if (folder / RECORD).is_file():
        text = (folder / RECORD).read_text(encoding="utf-8")
        record = storage.parse_versioned(text, FORMAT_VERSION, folder / RECORD)
        if record["lora_rank"]:
            return _load_adapter(folder, record["encoder"])
    model, missing = pretrained.load_model(AutoModelForSequenceClassification, name)
    if missing:
        raise ValueError(
            f"{name} is not a trained classifier: it has no weights for {min(missing)}. "
            "Train one with `normfast classifier train`"
        )
    return model, pretrained.load_tokenizer(name)


def _load_adapter(folder: Path, encoder: str) -> tuple[Any, Any]:
    from peft import PeftModel

    if not (folder / "adapter_model.safetensors").is_file():  # peft would try a pickle next
        raise FileNotFoundError(f"{folder} has no adapter_model.safetensors")
    with torch.random.fork_rng(devices=[]):  # the head and adapter are drawn, then overwritten
        model, tokenizer = load_encoder(encoder)
        adapted = PeftModel.from_pretrained(model, folder, torch_device="cpu")
    return adapted.merge_and_unload(), tokenizer
