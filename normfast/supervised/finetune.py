"""`normfast.finetune`: teaching a model the language of a corpus."""

import math
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from normfast import storage
from normfast.data.corpus import read_corpus
from normfast.data.labelled import Schema
from normfast.data.tables import as_sources, describe
from normfast.decoding.language_model import LanguageModel, frozen
from normfast.models.load import load_causal, name_of
from normfast.models.save import rehearse_saving, save_model
from normfast.report.progress import stage
from normfast.settings import configured_by
from normfast.supervised.checkpoint import Checkpoint, JobFolder
from normfast.supervised.config import FinetuneConfig
from normfast.supervised.descent import descend, require_room_for_epochs

FORMAT_VERSION = 1
RECORD = "finetune.json"

Sequences = list[list[int]]


def _cut(lm: LanguageModel, texts: Sequence[str], length: int, budget: int | None) -> Sequences:
    """Cut each text and an EOS into pieces that predict every token but the first once."""
    ends = [] if lm.tokenizer.eos_token_id is None else [lm.tokenizer.eos_token_id]
    pieces: Sequences = []
    left = math.inf if budget is None else budget
    for ids in lm.encode(texts):
        ids += ends if ids[-1:] != ends else []
        for start in range(0, len(ids) - 1, length):
            if left <= 0:
                return pieces
            pieces.append(ids[start : start + 1 + int(min(length, left))])
            left -= len(pieces[-1]) - 1
    return pieces


def _batches(sequences: Sequences, tokens: int) -> Iterator[Sequences]:
    batch: Sequences = []
    for ids in sequences:
        batch.append(ids)
        if sum(map(len, batch)) - len(batch) >= tokens:
            yield batch
            batch = []
    if batch:
        yield batch


def _losses(lm: LanguageModel, batch: Sequences, reduction: str) -> Tensor:
    replay = lm.replay([ids[:1] for ids in batch], [ids[1:] for ids in batch])
    return lm.loss(replay, torch.ones_like(replay.targets), reduction)


@torch.no_grad()
def _perplexity(lm: LanguageModel, sequences: Sequences, tokens: int) -> float | None:
    losses = [_losses(lm, batch, "none") for batch in _batches(sequences, tokens)]
    return torch.cat(losses).mean().double().exp().item() if losses else None


def _fit(
    lm: LanguageModel,
    texts: Sequence[str],
    held_out: Sequence[str],
    config: FinetuneConfig,
    folder: JobFolder,
) -> dict[str, Any]:
    """Train from wherever the run stopped, and return its part of the record."""
    length, tokens = min(config.context, lm.positions or config.context), config.batch_tokens
    sequences, rng = _cut(lm, texts, length, config.max_tokens), random.Random(config.seed)
    measured = _cut(lm, held_out, length, None) if held_out else []
    if not sequences:
        raise ValueError("the corpus has no text of more than one token")
    require_room_for_epochs(config.epochs, len(sequences))
    epoch_orders = (rng.sample(sequences, len(sequences)) for _ in range(config.epochs))
    batches = [batch for order in epoch_orders for batch in _batches(order, tokens)]

    def losses(batch: Sequences) -> list[Tensor]:
        """Divide by a fixed count, so that a short last batch moves the weights less."""
        return [_losses(lm, batch, "sum") / tokens]

    def perplexity() -> float | None:
        stage("Evaluating", config.progress and bool(measured))
        return _perplexity(lm, measured, tokens)

    settings = config.values(
        "mixture", "epochs", "context", "batch_tokens", "learning_rate", "seed"
    )
    inputs = {"corpus, max_tokens and tokenizer": sequences, "eval_corpus": measured}
    checkpoint = Checkpoint(
        folder.checkpoint, lm.model, settings, inputs, config.checkpoint_seconds
    )
    if not checkpoint.steps:
        checkpoint.notes["before"] = perplexity()
    descend(lm.model, losses, batches, config.learning_rate, config.progress, checkpoint)
    both = {"before": checkpoint.notes["before"], "after": perplexity()}
    return {
        "tokens": sum(len(ids) - 1 for ids in sequences),
        **settings,
        "steps": len(batches),
        "perplexity": both if measured else None,
    }


@configured_by(FinetuneConfig)
def finetune(config: FinetuneConfig) -> dict[str, Any]:
    """Train all of a causal model's weights on a corpus, and save it for `from_pretrained`.

    Returns:
        What is written to `finetune.json`: the settings, the counts and the perplexities.

    Raises:
        ValueError: a setting, the corpus or the model cannot be used.
        FileExistsError: `output_dir` is not empty, and is not a run to resume.

    Example:
        ```python
        record = normfast.finetune("distilbert/distilgpt2", "stories.csv", "storyteller")
        ```
    """
    reading = config.schema or Schema(), config.mixture, config.seed, config.encoding
    sources, others = as_sources(config.corpus), as_sources(config.eval_corpus)
    texts = read_corpus(sources, *reading)
    held_out = read_corpus(others, *reading) if others else []
    if not texts:
        raise ValueError("corpus is empty")

    folder = JobFolder(Path(config.output_dir).resolve())
    with folder.claimed(config.resume):
        stage("Loading the model", config.progress)
        model, tokenizer = load_causal(config.model, config.tokenizer, config.device)
        rehearse_saving(model, tokenizer)
        with frozen(model) as inner:
            lm = LanguageModel(inner.requires_grad_(True), tokenizer)
            record = {
                "format_version": FORMAT_VERSION,
                "model": name_of(model),
                "corpus": list(map(describe, sources)),
                **_fit(lm, texts, held_out, config, folder),
            }

        def write(draft: Path) -> None:
            save_model(draft, model, tokenizer)
            storage.write_json(draft / RECORD, record)

        stage("Saving the model", config.progress)
        folder.finish(write, RECORD)
    return record
