"""The narrative-flow critic: a classifier of whether one sentence directly follows another."""

import os
import random
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import pandas as pd

from normfast.arguments import require_integer
from normfast.critics.passages import split_corpus
from normfast.data.labelled import Schema
from normfast.data.tables import Source
from normfast.devices import Device
from normfast.metrics import intervals
from normfast.metrics.classification import THRESHOLD
from normfast.rewards.classifier import ClassifierReward
from normfast.supervised.classifier import train_classifier

# It must have learned to read two texts together: a sentence embedder stays at chance.
ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
_HELD_OUT = 1000  # pairs of each kind


def _rows(texts: Sequence[list[str]], most: int, rng: random.Random) -> "pd.DataFrame":
    """Each sentence before its successor, and before some other sentence of its own text."""
    rows = []
    for text in texts:
        for first, second in pairwise(text):
            if others := [x for x in text if x.strip() not in (first.strip(), second.strip())]:
                rows.append([(first, second, 1), (first, rng.choice(others), 0)])
    if not rows:
        raise ValueError("no text has three different sentences, so none can be shuffled")
    kept = [row for both in rng.sample(rows, min(most, len(rows))) for row in both]
    return pd.DataFrame(kept, columns=["context", "text", "label"])


def train_flow_critic(
    corpus: Source | Sequence[Source],
    output_dir: str | os.PathLike[str],
    *,
    eval_corpus: Source | Sequence[Source] | None = None,
    text_column: str | None = None,
    encoder: str = ENCODER,
    max_pairs: int = 20_000,
    epochs: int = 1,
    seed: int = 0,
    device: Device = None,
    encoding: str | None = None,
) -> dict[str, Any]:
    """Train the critic that `summarize` takes as `flow`, and return its held-out accuracy.

    Args:
        corpus: texts of three sentences or more, best of the summaries' own kind.
        output_dir: a new or empty folder. It gets a classifier.
        eval_corpus: texts to measure on; by default a tenth of `corpus`.
        max_pairs: of adjacent sentences. There are as many shuffled ones.
        text_column, encoder, epochs, seed, device, encoding: as for `train_classifier`.
    """
    require_integer("max_pairs", max_pairs, 1)
    rng = random.Random(seed)
    texts, held_texts = split_corpus(corpus, eval_corpus, text_column, 3, rng, encoding)
    held = _rows(held_texts, _HELD_OUT, rng)
    train_classifier(
        _rows(texts, max_pairs, rng),
        output_dir,
        schema=Schema(context_column="context"),
        encoder=encoder,
        lora_rank=0,
        epochs=epochs,
        seed=seed,
        device=device,
    )
    critic = ClassifierReward(output_dir, device=device)
    held["score"] = critic(list(held["context"]), completions=list(held["text"]))
    right = ((held["score"] >= THRESHOLD) == held["label"]).to_numpy()
    scores = held["score"].to_numpy().reshape(-1, 2)
    return {
        "pairs": len(held),
        "accuracy": intervals.share(right.reshape(-1, 2)),
        "ranking_accuracy": intervals.proportion(scores[:, 0] > scores[:, 1]),
    }
