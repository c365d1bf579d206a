"""Fine-tuning an encoder to tell acceptable sentences from unacceptable ones."""

import os
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from rich.console import Console
from rich.progress import track
from transformers import get_linear_schedule_with_warmup

from normfast.arguments import require_integer, require_number
from normfast.data.labelled import Example, read_examples
from normfast.devices import Device, choose_device
from normfast.layers import twin
from normfast.rewards.classifier import ClassifierReward, context_length
from normfast.rewards.store import load_encoder, save_classifier

_SORTED_POOL = 32  # batches


def _epoch(lengths: Sequence[int], batch_size: int, rng: random.Random) -> list[list[int]]:
    """Shuffled batches of like lengths, which spend almost nothing on padding."""
    order = rng.sample(range(len(lengths)), len(lengths))
    batches = []
    for start in range(0, len(order), _SORTED_POOL * batch_size):
        pool = sorted(order[start : start + _SORTED_POOL * batch_size], key=lengths.__getitem__)
        batches += [pool[i : i + batch_size] for i in range(0, len(pool), batch_size)]
    rng.shuffle(batches)
    return batches


def _fit(
    model: Any, tokenizer: Any, examples: Sequence[Example], limit: int, settings: dict[str, Any]
) -> None:
    ids = tokenizer([e.text for e in examples], truncation=True, max_length=limit).input_ids
    labels = torch.tensor([e.label for e in examples])
    lengths, rng = [len(row) for row in ids], random.Random(settings["seed"])
    batches = [
        batch
        for _ in range(settings["epochs"])
        for batch in _epoch(lengths, settings["batch_size"], rng)
    ]
    parameters = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=settings["learning_rate"], fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, len(batches) // 16, len(batches))
    model.train(settings["epochs"] > 1)  # dropout only slows a run that sees each example once
    for batch in track(batches, "Training", console=Console(stderr=True)):
        inputs = tokenizer.pad({"input_ids": [ids[i] for i in batch]}, return_tensors="pt")
        inputs["labels"] = labels[batch]
        model(**inputs.to(parameters[0].device)).loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, error_if_nonfinite=True)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def accuracy(classifier: ClassifierReward, examples: Sequence[Example]) -> float:
    """The share of `examples` on whose label's side of 0.5 the classifier comes down."""
    scores = classifier(completions=[e.text for e in examples])
    return sum((s >= 0.5) == e.label for s, e in zip(scores, examples, strict=True)) / len(scores)


def train_classifier(
    data: Sequence[str | os.PathLike[str]],
    output_dir: str | os.PathLike[str],
    *,
    eval_data: Sequence[str | os.PathLike[str]] = (),
    encoder: str = "FacebookAI/roberta-base",
    lora_rank: int = 8,
    epochs: int = 1,
    batch_size: int = 32,
    learning_rate: float | None = None,
    seed: int = 0,
    device: Device = None,
) -> dict[str, float]:
    """Train a classifier that `ClassifierReward(output_dir)` opens.

    Args:
        data: files with `text` and `label` columns, where 1 is acceptable and 0 is not.
        output_dir: a new or empty folder.
        eval_data: more such files, to measure the saved classifier on.
        encoder: the pretrained encoder's hub name or folder.
        lora_rank: the adapter's rank; 0 trains and saves the whole encoder.
        epochs: passes over the data.
        batch_size: sentences in each update.
        learning_rate: the peak rate; 5e-4 for an adapter and 1e-4 for a whole encoder by default.
        seed: fixes the initial head and the order of the data.
        device: where to train; by default a CUDA GPU if there is one.

    Returns:
        The accuracy on each file of `eval_data`.
    """
    if learning_rate is None:
        learning_rate = 5e-4 if lora_rank else 1e-4
    require_integer("lora_rank", lora_rank, 0)
    require_integer("epochs", epochs, 1)
    require_integer("batch_size", batch_size, 1)
    require_integer("seed", seed, 0)
    require_number("learning_rate", learning_rate, positive=True)
    folder, device = Path(output_dir).resolve(), choose_device(device)
    if folder.exists() and any(folder.iterdir()):
        raise FileExistsError(f"{output_dir} is not empty: choose another output_dir")
    examples = [example for path in data for example in read_examples(Path(path))]
    held_out = {os.fspath(path): read_examples(Path(path)) for path in eval_data}
    if len({example.label for example in examples}) < 2:
        raise ValueError("the data must hold both acceptable (1) and unacceptable (0) sentences")
    folder.mkdir(parents=True, exist_ok=True)  # fail now, not after the training, if we cannot

    settings = {
        "encoder": str(Path(encoder).resolve()) if Path(encoder).is_dir() else encoder,
        "lora_rank": lora_rank,
        "epochs": epochs,
        "batch_size": batch_size,
        "learning_rate": learning_rate,
        "seed": seed,
        "examples": len(examples),
    }
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        model, tokenizer = load_encoder(encoder)
        limit = context_length(model, tokenizer)
        if lora_rank:
            lora = LoraConfig(
                task_type="SEQ_CLS",
                r=lora_rank,
                lora_alpha=2 * lora_rank,
                target_modules="all-linear",
            )
            model = get_peft_model(model, lora)
        _fit(twin(model.to(device)), tokenizer, examples, limit, settings)
    save_classifier(folder, model.cpu(), tokenizer, settings)

    saved = ClassifierReward(folder, device=device)
    return {path: accuracy(saved, rows) for path, rows in held_out.items()}
