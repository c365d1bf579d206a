"""Right padding, gaps in the mask, embeddings, encoder outputs and shared prefixes."""

import pytest
import torch
from torch.testing import assert_close

import normfast
from tests import tiny
from tests.hf.compare import CAUSAL, assert_same, is_fast, prompts, small

NO_WINDOW = {"sliding_window": 64}
GAPS = torch.tensor([[1, 1, 1, 0, 0, 0], [0, 1, 0, 0, 1, 1], [1, 0, 1, 1, 1, 0], [1] * 6])


def padded(model):
    return {"input_ids": prompts(model, [6] * 4)["input_ids"], "attention_mask": GAPS}


def embedded(model, inputs):
    embeddings = model.get_input_embeddings()(inputs["input_ids"]).detach()
    return {"inputs_embeds": embeddings, "attention_mask": inputs["attention_mask"]}


@pytest.mark.parametrize("architecture", CAUSAL)
def test_every_family_takes_right_padding_and_embeddings(architecture):
    model = small(architecture, **NO_WINDOW)
    for inputs in (padded(model), embedded(model, prompts(model))):
        assert is_fast(model, **inputs, max_new_tokens=5)
        assert_same(model, **inputs, max_new_tokens=5)


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
@pytest.mark.parametrize("beams", [1, 3])
def test_they_work_together_and_with_beams(either_way, architecture, beams):
    model = small(architecture)
    inputs, search = padded(model), {"num_beams": beams, "max_new_tokens": 20}
    for given in (inputs, embedded(model, inputs), inputs | embedded(model, inputs)):
        assert is_fast(model, **given, **search)
        assert_same(model, **given, **search)


def test_right_padding_on_every_back_end(backend):
    model = small("llama")
    inputs = {name: x.to(model.device) for name, x in padded(model).items()}
    assert_same(model, **inputs, max_new_tokens=4)


@pytest.mark.parametrize("architecture", ["t5", "bart"])
@pytest.mark.parametrize("beams", [1, 2])
def test_an_encoder_decoder_takes_encoder_outputs_or_embeddings(architecture, beams):
    model = small(architecture)
    inputs, search = prompts(model), {"num_beams": beams, "max_new_tokens": 5}

    def encoded():  # transformers expands them in place
        outputs = model.get_encoder()(**inputs)
        return {"encoder_outputs": outputs, "attention_mask": inputs["attention_mask"]}

    assert is_fast(model, **encoded(), **search)
    assert_close(
        normfast.generate(model, **encoded(), **search), model.generate(**inputs, **search)
    )
    assert is_fast(model, **embedded(model, inputs), **search)
    assert_same(model, **embedded(model, inputs), **search)


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2"])
def test_rows_that_share_a_prefix_read_it_once(either_way, tokens_fed, architecture):
    model, system = small(architecture), [3, 4, 5, 6, 7, 8, 9]
    rows = [[*system, 10, 11], [*system, 10, 12], system, [20, 21], [*system, 10, 11], [3, 13]]
    padding = {"padding": True, "padding_side": "left", "return_tensors": "pt"}
    inputs = tiny.tokenizer().pad({"input_ids": rows}, **padding)
    assert_same(model, **inputs, max_new_tokens=6)
    assert tokens_fed[0] == len(system) + 3 + 2 + 1


def test_prefill_chunk_size_limits_each_pass(either_way, tokens_fed):
    model = small("llama")
    arguments = prompts(model, [11]) | {"max_new_tokens": 3, "prefill_chunk_size": 4}
    assert_same(model, **arguments)
    assert tokens_fed[:4] == [4, 4, 3, 1]
