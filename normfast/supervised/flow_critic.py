"""The narrative-flow critic: a classifier of whether one sentence directly follows another."""

import random
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import pandas as pd

from normfast.critics.passages import split_corpus
from normfast.data.labelled import Schema
from normfast.metrics import intervals
from normfast.metrics.classification import THRESHOLD
from normfast.rewards.classifier import ClassifierReward
from normfast.settings import configured_by
from normfast.supervised.classifier import train_classifier
from normfast.supervised.config import FlowCriticConfig

_HELD_OUT = 1000  # pairs of each kind


def _rows(texts: Sequence[list[str]], most: int, rng: random.Random) -> "pd.DataFrame":
    """Pair each sentence with its successor, and with some other sentence of its own text."""
    rows = []
    for text in texts:
        for first, second in pairwise(text):
            if others := [x for x in text if x.strip() not in (first.strip(), second.strip())]:
                rows.append([(first, second, 1), (first, rng.choice(others), 0)])
    if not rows:
        raise ValueError("no text has three different sentences, so none can be shuffled")
    kept = [row for both in rng.sample(rows, min(most, len(rows))) for row in both]
    return pd.DataFrame(kept, columns=["context", "text", "label"])


@configured_by(FlowCriticConfig)
def train_flow_critic(config: FlowCriticConfig) -> dict[str, Any]:
    """Train the critic that `summarize` takes as `flow`, ideally on texts like the summaries.

    Returns:
        The number of held-out `pairs`, the critic's `accuracy` on them, and its
        `ranking_accuracy`: how often it puts the next sentence above a shuffled one.

    Raises:
        ValueError: no text has three different sentences.
        FileExistsError: `output_dir` is not empty.

    Example:
        ```python
        normfast.train_flow_critic("abstracts.csv", "flow")
        ```
    """
    rng = random.Random(config.seed)
    texts, held_texts = split_corpus(
        config.corpus, config.eval_corpus, config.text_column, 3, rng, config.encoding
    )
    held = _rows(held_texts, _HELD_OUT, rng)
    train_classifier(
        _rows(texts, config.max_pairs, rng),
        schema=Schema(context_column="context"),
        lora_rank=0,
        **config.values("output_dir", "encoder", "epochs", "seed", "device"),
        **config.values("checkpoint_seconds", "resume"),
    )
    critic = ClassifierReward(config.output_dir, device=config.device)
    held["score"] = critic(list(held["context"]), completions=list(held["text"]))
    right = ((held["score"] >= THRESHOLD) == held["label"]).to_numpy()
    scores = held["score"].to_numpy().reshape(-1, 2)
    return {
        "pairs": len(held),
        "accuracy": intervals.share(right.reshape(-1, 2)),
        "ranking_accuracy": intervals.proportion(scores[:, 0] > scores[:, 1]),
    }
