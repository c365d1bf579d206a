"""`normfast.finetune`: teaching a model the language of a corpus."""

import math
import os
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from normfast import storage
from normfast.arguments import require_integer, require_number
from normfast.data.corpus import read_corpus
from normfast.data.labelled import Schema
from normfast.data.tables import Source, as_sources, describe
from normfast.decoding.language_model import LanguageModel, frozen
from normfast.devices import Device
from normfast.models.load import load_causal, name_of
from normfast.models.save import rehearse_saving, save_model
from normfast.supervised.descent import descend
from normfast.train.rollouts import Replay

FORMAT_VERSION = 1
RECORD = "finetune.json"

Sequences = list[list[int]]


def _cut(lm: LanguageModel, texts: Sequence[str], length: int, budget: int | None) -> Sequences:
    """Each text and an EOS, in pieces that predict every token but the first exactly once."""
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
    replay = Replay.of(batch, [1] * len(batch), lm.model.device)
    return lm.loss(replay, torch.ones_like(replay.targets), reduction)


@torch.no_grad()
def _perplexity(lm: LanguageModel, sequences: Sequences, tokens: int) -> float | None:
    losses = [_losses(lm, batch, "none") for batch in _batches(sequences, tokens)]
    return torch.cat(losses).mean().double().exp().item() if losses else None


def finetune(
    model: Any,
    corpus: Source | Sequence[Source],
    output_dir: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    eval_corpus: Source | Sequence[Source] = (),
    schema: Schema | None = None,
    mixture: str | None = None,
    max_tokens: int | None = None,
    epochs: int = 1,
    context: int = 256,
    batch_tokens: int = 1024,
    learning_rate: float = 1e-4,
    seed: int = 0,
    progress: bool = True,
    device: Device = None,
    encoding: str | None = None,
) -> dict[str, Any]:
    """Train all of a causal model's weights on a corpus, and save it for `from_pretrained`.

    Args:
        model: a hub name, a folder, or a loaded model, which is trained in place.
        corpus: tables with a text in each row. Each text is followed by an EOS.
        output_dir: a new or empty folder.
        tokenizer: needed with a loaded model.
        eval_corpus: more such tables, for the perplexity before and after.
        schema: the tables' columns and label values.
        mixture: None takes every text. Of labelled ones, "ext" takes the unacceptable, and "bal"
            equal numbers of acceptable and unacceptable.
        max_tokens: train on a random sample of the texts with this many tokens.
        epochs: passes over those tokens.
        context: a longer text is cut into pieces of this many tokens.
        batch_tokens: the least number of tokens in each update.
        learning_rate: AdamW's peak rate.
        seed: fixes the sample and its order.
        progress: show a progress bar.
        device: as for `train`.
        encoding: of the text files. By default UTF-8, or else Windows-1252 with a warning.

    Returns:
        What is written to `finetune.json`: the settings, the counts and the perplexities.
    """
    counts = {"epochs": epochs, "context": context, "batch_tokens": batch_tokens}
    for name, value in (
        counts | ({} if max_tokens is None else {"max_tokens": max_tokens})
    ).items():
        require_integer(name, value, 1)
    require_integer("seed", seed, 0)
    require_number("learning_rate", learning_rate, positive=True)
    folder, schema, sources = Path(output_dir).resolve(), schema or Schema(), as_sources(corpus)
    texts = read_corpus(sources, schema, mixture, seed, encoding)
    others = as_sources(eval_corpus)
    held_out = read_corpus(others, schema, mixture, seed, encoding) if others else []
    if not texts:
        raise ValueError("corpus is empty")
    storage.claim_empty(folder)

    model, tokenizer = load_causal(model, tokenizer, device)
    rehearse_saving(model, tokenizer)
    with frozen(model) as inner:
        lm = LanguageModel(inner.requires_grad_(True), tokenizer)
        length = min(context, lm.positions or context)
        sequences, rng = _cut(lm, texts, length, max_tokens), random.Random(seed)
        measured = _cut(lm, held_out, length, None) if held_out else []
        if not sequences:
            raise ValueError("the corpus has no text of more than one token")
        lm.verify(max(map(len, sequences)))
        epoch_orders = (rng.sample(sequences, len(sequences)) for _ in range(epochs))
        batches = [batch for order in epoch_orders for batch in _batches(order, batch_tokens)]
        before = _perplexity(lm, measured, batch_tokens)
        # A sum over a fixed count, so that a short last batch moves the weights less.
        descend(
            inner, lambda b: _losses(lm, b, "sum") / batch_tokens, batches, learning_rate, progress
        )
        after = _perplexity(lm, measured, batch_tokens)

    record = {
        "format_version": FORMAT_VERSION,
        "model": name_of(model),
        "corpus": list(map(describe, sources)),
        "mixture": mixture,
        "tokens": sum(len(ids) - 1 for ids in sequences),
        **counts,
        "learning_rate": learning_rate,
        "seed": seed,
        "steps": len(batches),
        "perplexity": {"before": before, "after": after} if measured else None,
    }
    with storage.atomic(folder) as draft:
        save_model(draft, model, tokenizer)
        storage.write_json(draft / RECORD, record)
    return record
