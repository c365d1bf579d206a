"""A run's `adapter/` gives the trained logits on the base model that it names."""

from functools import partial

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from normfast.models.load import load_generator
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

IDS = torch.tensor([[4, 5, 6, 7, 300]])
REPLICATED = {"target_modules": ["q_proj"], "layer_replication": [(0, 2), (1, 2)]}
TIED = {"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True}
full = partial(pytest.param, marks=pytest.mark.full)
opened = AutoModelForCausalLM.from_pretrained


def save_base(folder, tied=True):
    return tiny.save_model(folder / "base", architecture="llama", tie_word_embeddings=tied)


def adapted(model, **options):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, **options)).eval()


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS).logits


def assert_saved(run, model, base):
    """`base` is the starting model as the user of peft would load it."""
    by_peft = peft.PeftModel.from_pretrained(base, run / "adapter")
    for again in (opened(run / "model"), by_peft, load_generator(str(run / "adapter"))):
        assert_close(logits(again), logits(model), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("tied", "options"),
    [
        (True, None),
        full(False, None),
        full(False, {"target_modules": ["q_proj", "embed_tokens"]}),
        full(True, {"target_modules": ["q_proj"], "trainable_token_indices": [5, 321]}),
    ],
)
def test_resized_embeddings_are_saved_with_the_adapter(tmp_path, tied, options):
    model, other = (opened(save_base(tmp_path, tied)) for _ in range(2))
    for each in (model, other):
        each.resize_token_embeddings(tiny.VOCAB + 8, mean_resizing=False)
    model = adapted(model, **options) if options else model
    tiny.train(tmp_path / "run", model, trainable="lora", steps=1)
    assert_saved(tmp_path / "run", model, other)


@pytest.mark.full
def test_a_model_that_an_earlier_run_changed_in_place_is_saved_with_the_adapter(tmp_path):
    model = opened(base := save_base(tmp_path))
    tiny.train(tmp_path / "first", model)
    tiny.train(tmp_path / "run", model, trainable="lora", steps=1)
    assert_saved(tmp_path / "run", model, opened(base))


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:converting the model")
def test_a_model_that_was_only_loaded_in_half_precision_adds_nothing_to_the_adapter(tmp_path):
    model = opened(save_base(tmp_path), dtype=torch.bfloat16)
    tiny.train(tmp_path / "run", model, trainable="lora", steps=1)
    assert all("lora_" in x for x in load_file(tmp_path / "run/adapter/adapter_model.safetensors"))


@pytest.mark.parametrize("precision", ["fp32", full("bf16")])
@pytest.mark.parametrize("options", [REPLICATED, TIED], ids=["replicated", "tied"])
def test_lora_with_shared_weights_trains_resumes_and_saves(tmp_path, options, precision):
    base, settings = save_base(tmp_path), {"trainable": "lora", "precision": precision}
    model, whole = (adapted(opened(base), **options) for _ in range(2))
    start = logits(model)
    tiny.train(tmp_path / "run", model, steps=2, **settings)
    tiny.train(tmp_path / "run", model, resume=True, **settings)
    tiny.train(tmp_path / "whole", whole, **settings)
    assert tiny.same_weights(model, whole) and (logits(model) - start).abs().max() > 1e-2
    assert_saved(tmp_path / "run", model, opened(base))


@pytest.mark.parametrize(("options", "trainable"), [(REPLICATED, "last-block"), (TIED, "lora")])
def test_a_shared_weight_gets_the_gradient_of_all_its_uses(tmp_path, options, trainable):
    model = adapted(opened(save_base(tmp_path)), init_lora_weights=False, **options)
    with tiny.policy(model, trainable=trainable) as policy:
        rollouts = policy.roll_out(["Ann finds"], torch.tensor([[1]]))
        policy.backward(rollouts, torch.ones(len(rollouts.logprobs)))
        found = {name: master.grad for name, master in policy.weights.masters.items()}
    inner, prompt = model.get_base_model().requires_grad_(), tiny.tokenizer()("Ann finds").input_ids
    (-tiny.own_logprobs(inner, prompt, rollouts.completion_ids[0]).sum()).backward()
    if options is TIED:
        embeddings, head = inner.model.embed_tokens, inner.lm_head
        embeddings.lora_embedding_A.default.grad += head.lora_B.default.weight.grad.T
        embeddings.lora_embedding_B.default.grad += head.lora_A.default.weight.grad.T
    assert_close(found, {x: inner.get_parameter(x).grad for x in found}, atol=1e-3, rtol=1e-3)
