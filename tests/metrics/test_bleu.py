from statistics import fmean

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu

from normfast import metrics


@given(st.lists(st.lists(st.integers(0, 3), max_size=9), min_size=2, max_size=6), st.integers(1, 5))
def test_it_equals_nltk(texts, n):
    expected = fmean(
        sentence_bleu(texts[:i] + texts[i + 1 :], text, [1 / n] * n, SmoothingFunction().method1)
        for i, text in enumerate(texts)
    )
    assert metrics.self_bleu(texts, n) == pytest.approx(expected, abs=1e-12)


def test_copies_score_1_and_strangers_and_empty_texts_0():
    assert metrics.self_bleu([[1, 2, 3, 4]] * 2) == 1
    assert metrics.self_bleu([[1, 2], [3, 4]]) == metrics.self_bleu([[], []]) == 0


def test_tensors_arrays_and_words_count_as_lists_do():
    texts = torch.randint(4, (5, 12))
    words = [[str(x) for x in row] for row in texts.tolist()]
    assert len({metrics.self_bleu(x) for x in (texts, texts.numpy(), texts.tolist(), words)}) == 1


def test_one_text_or_a_string_is_refused():
    with pytest.raises(ValueError, match="at least 2 texts, got 1"):
        metrics.self_bleu([[1, 2]])
    for texts in (["a b", "a c"], [1, 2], torch.ones(3)):
        with pytest.raises(TypeError, match="sequence of tokens"):
            metrics.self_bleu(texts)
