"""Fine-tuning an encoder to tell acceptable sentences from unacceptable ones."""

import os
import random
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.nn import functional

from normfast.data.labelled import Example, Schema, read_examples, require_both_classes
from normfast.data.labels import ACCEPTABLE, NEUTRAL, UNACCEPTABLE
from normfast.data.tables import as_sources, describe
from normfast.devices import choose_device, has_bf16
from normfast.metrics.classification import calibration
from normfast.models.adapters import unwrapped
from normfast.report.progress import stage
from normfast.rewards.batching import BatchedClassifier, class_logits
from normfast.rewards.classifier import ClassifierReward, context_length, encode, good_log_odds
from normfast.rewards.judging import judge_examples
from normfast.rewards.store import (
    RECORD,
    encoder_seed,
    load_classifier,
    load_encoder,
    read_record,
    save_classifier,
)
from normfast.settings import configured_by
from normfast.supervised.checkpoint import Checkpoint, JobFolder
from normfast.supervised.config import ENCODER, LORA_RANK, ClassifierConfig
from normfast.supervised.descent import descend, require_room_for_epochs

_SORTED_POOL = 32  # batches
_MICRO_BATCH_TOKENS = 2048  # with padding. 32 texts of 512 tokens would take DeBERTa over 24 GB


def _epoch(lengths: Sequence[int], batch_size: int, rng: random.Random) -> list[list[int]]:
    """Return shuffled batches of like lengths, which spend almost nothing on padding."""
    order = rng.sample(range(len(lengths)), len(lengths))
    batches = []
    for start in range(0, len(order), _SORTED_POOL * batch_size):
        pool = sorted(order[start : start + _SORTED_POOL * batch_size], key=lengths.__getitem__)
        batches += [pool[i : i + batch_size] for i in range(0, len(pool), batch_size)]
    rng.shuffle(batches)
    return batches


def _micro_batches(batch: list[int], lengths: Sequence[int]) -> list[list[int]]:
    """Split a batch that is sorted by length, so that a long text does not pad all the others."""
    parts: list[list[int]] = []
    for i in batch:
        if not parts or (len(parts[-1]) + 1) * lengths[i] > _MICRO_BATCH_TOKENS:
            parts.append([])
        parts[-1].append(i)
    return parts


def _weights(labels: Tensor, balance: bool) -> Tensor:
    """Return weights with a mean of 1. With `balance`, the unacceptable examples have half."""
    bad = labels == UNACCEPTABLE
    share = bad.float().mean()
    return 0.5 / share.where(bad, 1 - share) if balance else torch.ones(len(labels))


def _fit(
    classifier: BatchedClassifier,
    inputs: Sequence[Any],
    labels: Tensor,
    settings: dict[str, Any],
    checkpoint: Checkpoint,
) -> None:
    model, weights = classifier.model, _weights(labels, settings["balance"])
    bf16 = settings["bf16"] and has_bf16(model.device)
    lengths, rng = [len(x.input_ids) for x in inputs], random.Random(settings["seed"])
    batches = [
        batch
        for _ in range(settings["epochs"])
        for batch in _epoch(lengths, settings["batch_size"], rng)
    ]
    model.train(settings["epochs"] > 1)  # dropout only slows a run that sees each example once

    def losses(batch: list[int]) -> Iterator[Tensor]:
        for part in _micro_batches(batch, lengths):
            with torch.autocast(model.device.type, torch.bfloat16) if bf16 else nullcontext():
                logits = classifier([inputs[i] for i in part]).cpu()
            each = functional.cross_entropy(logits, labels[part], reduction="none")
            yield each @ weights[part] / len(batch)

    descend(model, losses, batches, settings["learning_rate"], checkpoint=checkpoint)
    model.eval()


def _describe_model(
    start: str | None, encoder: str | None, lora_rank: int | None, neutral_class: bool | None
) -> dict[str, Any]:
    given = {"encoder": encoder, "lora_rank": lora_rank, "neutral_class": neutral_class}
    if start is None:
        encoder = encoder or ENCODER
        return {
            "encoder": str(Path(encoder).resolve()) if Path(encoder).is_dir() else encoder,
            "lora_rank": LORA_RANK if lora_rank is None else lora_rank,
            "neutral_class": bool(neutral_class),
            "knows_context": False,
            "by_sentence": False,
        }
    if (record := read_record(start)) is None:
        raise ValueError(
            f"start must be 'norms' or a classifier that normfast trained, got {start!r}"
        )
    for name, value in given.items():
        if value is not None and value != record[name]:
            raise ValueError(f"{start} has {name}={record[name]!r}, so leave {name} unset")
    kept = {name: record[name] for name in (*given, "knows_context", "by_sentence")}
    return kept | {"encoder_seed": encoder_seed(record)}


def _drawn_modules(drawn: set[str]) -> list[str]:
    """Return the modules that hold these weights, but for the head, which peft saves by itself."""
    modules = {name.rpartition(".")[0] for name in drawn}
    return sorted(x for x in modules if x.partition(".")[0] not in ("classifier", "score"))


def _load(start: str | None, settings: dict[str, Any]) -> tuple[Any, Any]:
    if start is not None:
        return load_classifier(start, trainable=True)
    model, tokenizer, drawn = load_encoder(settings["encoder"], 2 + settings["neutral_class"])
    if rank := settings["lora_rank"]:
        lora = LoraConfig(
            task_type="SEQ_CLS",
            r=rank,
            lora_alpha=2 * rank,
            target_modules="all-linear",
            modules_to_save=_drawn_modules(drawn) or None,
        )
        model = get_peft_model(model, lora)
    return model, tokenizer


def _read(sources: Any, schema: Schema | None, encoding: str | None) -> list[Example]:
    sources = as_sources(sources)
    examples = [x for source in sources for x in read_examples(source, schema, encoding)]
    require_both_classes(examples, ", ".join(map(describe, sources)) or "the data")
    return examples


def _record(config: ClassifierConfig, start: str | None) -> dict[str, Any]:
    """Return the settings with every default worked out, as the classifier stores them."""
    settings = _describe_model(start, config.encoder, config.lora_rank, config.neutral_class)
    if config.by_sentence is not None:
        settings["by_sentence"] = config.by_sentence
    rate = (5e-4 if settings["lora_rank"] else 1e-4) * (0.4 if start else 1)
    return settings | {
        "start": start,
        "epochs": config.epochs or (3 if start else 1),
        "batch_size": config.batch_size or (8 if start else 32),
        "learning_rate": config.learning_rate or rate,
        **config.values("balance", "bf16", "seed"),
    }


def _train_and_save(
    config: ClassifierConfig,
    settings: dict[str, Any],
    examples: Sequence[Example],
    labels: Tensor,
    anchors: Sequence[Example],
    folder: JobFolder,
) -> None:
    """Train from wherever the run stopped, calibrate on any `anchors`, and save."""
    device = choose_device(config.device)
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.manual_seed(config.seed)
        stage("Loading the model", show=True)
        model, tokenizer = _load(settings["start"], settings)
        limit = context_length(unwrapped(model), tokenizer)
        inputs, anchor_inputs = (
            [
                encode(
                    tokenizer, limit, x.text, x.context if settings["knows_context"] else "", True
                )
                for x in part
            ]
            for part in (examples, anchors)
        )
        data = {"data": ([x.input_ids for x in inputs], labels.tolist())}
        checkpoint = Checkpoint(
            folder.checkpoint, model.to(device), settings, data, config.checkpoint_seconds
        )
        _fit(BatchedClassifier(model), inputs, labels, settings, checkpoint)
    record = settings | {"examples": len(examples)}
    if anchors:
        good = [ACCEPTABLE, NEUTRAL] if settings["neutral_class"] else [ACCEPTABLE]
        odds = good_log_odds(class_logits(model, anchor_inputs), good).numpy()
        record["calibration"] = calibration(odds, [x.label != UNACCEPTABLE for x in anchors])
    stage("Saving the model", show=True)
    folder.finish(lambda draft: save_classifier(draft, model.cpu(), tokenizer, record), RECORD)


@configured_by(ClassifierConfig)
def train_classifier(config: ClassifierConfig) -> dict[str, float]:
    """Train a classifier of acceptable sentences, which `ClassifierReward(output_dir)` opens.

    Returns:
        The accuracy on each table of `eval_data`.

    Raises:
        ValueError: a setting or a table cannot be used.
        FileExistsError: `output_dir` is not empty, and is not a run to resume.

    Example:
        ```python
        normfast.train_classifier("labelled.csv", "judge", start="norms", eval_data="dev.csv")
        ```
    """
    start = None if config.start is None else os.fspath(config.start)
    settings, schema, encoding = _record(config, start), config.schema, config.encoding
    folder, device = JobFolder(Path(config.output_dir).resolve()), choose_device(config.device)
    examples = _read(config.data, schema, encoding)
    held_out: dict[str, list[Example]] = {}
    for number, source in enumerate(as_sources(config.eval_data), 1):
        name = describe(source)  # every DataFrame has the same
        held_out[f"{name} {number}" if name in held_out else name] = read_examples(
            source, schema, encoding
        )
    anchors = []
    if config.calibration_data is not None:
        anchors = _read(config.calibration_data, schema, encoding)
    labels = torch.tensor([example.label for example in examples])
    if not settings["neutral_class"]:
        labels[labels == NEUTRAL] = ACCEPTABLE
    elif start is None and NEUTRAL not in labels:
        raise ValueError("neutral_class needs sentences labelled neutral, and the data has none")
    has_context = any(example.context for example in examples)
    settings["knows_context"] |= has_context
    settings["with_prompt"] = has_context if config.with_prompt is None else config.with_prompt
    require_room_for_epochs(settings["epochs"], len(examples))
    with folder.claimed(config.resume):
        _train_and_save(config, settings, examples, labels, anchors, folder)

    stage("Evaluating", show=bool(held_out))
    saved = ClassifierReward(folder.path, device=device)
    return {
        name: judge_examples(saved, rows)["accuracy"]["value"] for name, rows in held_out.items()
    }
