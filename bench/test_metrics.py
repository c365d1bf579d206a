"""Self-BLEU beside NLTK, on texts of 200 tokens that follow Zipf's law."""

from statistics import fmean

import numpy as np
import pytest
from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu

from normfast import metrics


def texts_of(count):
    odds = 1 / np.arange(1, 50_258)
    return np.random.default_rng(0).choice(len(odds), (count, 200), p=odds / odds.sum()).tolist()


def by_nltk(texts):
    smooth = SmoothingFunction().method1
    return fmean(
        sentence_bleu(texts[:i] + texts[i + 1 :], text, smoothing_function=smooth)
        for i, text in enumerate(texts)
    )


@pytest.mark.parametrize("count", [300, 5000])
def test_self_bleu(measure, count):
    texts = texts_of(count)
    assert (
        0 < measure(f"Self-BLEU, {count}", "normfast", metrics.self_bleu, lambda: (texts,), 5) < 1
    )


def test_nltk(benchmark, record):
    texts, benchmark.group = texts_of(300), "Self-BLEU, 300"
    expected = benchmark.pedantic(by_nltk, (texts,), rounds=1)
    record(benchmark.group, "NLTK", seconds=benchmark.stats["median"])
    assert metrics.self_bleu(texts) == pytest.approx(expected, abs=1e-9)
