import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import normfast
from normfast.hf.processors import Processors
from tests import tiny

CHOICES = [
    hf.TemperatureLogitsWarper(0.7),
    hf.TopKLogitsWarper(9),
    hf.TopKLogitsWarper(2, min_tokens_to_keep=4),
    hf.TopKLogitsWarper(20, filter_value=-30.0),
    hf.TopPLogitsWarper(0.6),
    hf.TopPLogitsWarper(0.3, min_tokens_to_keep=4),
    hf.MinPLogitsWarper(0.2),
    hf.MinLengthLogitsProcessor(5, [1, 99]),
    hf.MinNewTokensLengthLogitsProcessor(2, 1, 2),
    hf.RepetitionPenaltyLogitsProcessor(1.3),
]


@given(st.lists(st.sampled_from(CHOICES), max_size=5))
def test_any_list_of_processors_gives_the_same_scores_fused(listed):
    ids, scores = torch.randint(40, (3, 4)), torch.randn(3, 40)
    expected = hf.LogitsProcessorList(listed)(ids, scores.clone())
    assert_close(Processors(listed, {}, ())(ids, scores), expected)


def test_the_usual_warpers_become_the_samplers_own_settings():
    processors = Processors([CHOICES[i] for i in (7, 0, 1, 4, 6)], {}, ())
    settings = {"temperature": 0.7, "top_k": 9, "top_p": 0.6, "min_p": 0.2}
    assert processors.pop_truncation() == settings and not processors.rest


def test_the_warper_works_in_transformers_own_loop():
    model, ids = tiny.model(), torch.tensor([[5, 6]])
    warpers = [normfast.TruncationWarper(temperature=2.0, top_k=1)]
    sampled = model.generate(ids, do_sample=True, logits_processor=warpers, max_new_tokens=6)
    assert_close(sampled, model.generate(ids, max_new_tokens=6))
    with pytest.raises(ValueError, match="top_p"):
        normfast.TruncationWarper(top_p=2)
