"""The native block, and its reference implementation, against transformers' own."""

import functools

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

import normfast
from normfast.ops.cpu import BUILDS, Cpu
from normfast.ops.reference import Reference
from tests import tiny

IDS = torch.arange(5, 26).view(3, 7)


@pytest.fixture
def calls(monkeypatch):
    seen, block = [], Cpu.gpt2_block
    monkeypatch.setattr(Cpu, "gpt2_block", lambda *x: seen.append(1) or block(*x))
    return seen


def varied(**config):
    """With biases and norms that are not zeros and ones."""
    model = tiny.model(**config).requires_grad_(False)
    for parameter in (x for x in model.parameters() if x.dim() == 1):
        parameter += 0.3 * torch.randn_like(parameter)
    return model


def logits(generate, model, ids=IDS):
    settings = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    mask = torch.ones_like(ids)
    return torch.stack(generate(model, input_ids=ids, attention_mask=mask, **settings).logits)


def assert_as_transformers(model, **tolerance):
    expected = logits(type(model).generate, model)
    assert_close(
        logits(normfast.generate, model), expected, **{"atol": 1e-4, "rtol": 0} | tolerance
    )


@pytest.mark.parametrize("isa", BUILDS)
@pytest.mark.parametrize(
    "config",
    [
        {"n_embd": 64},
        {"n_embd": 21, "n_head": 3, "n_inner": 101, "layer_norm_epsilon": 0.1},
        {"n_inner": 5, "scale_attn_by_inverse_layer_idx": True, "scale_attn_weights": False},
    ],
)
def test_it_gives_transformers_logits(monkeypatch, calls, isa, config):
    monkeypatch.setenv("NORMFAST_CPU_ISA", isa)
    assert_as_transformers(varied(**config))
    assert len(calls) == 2 * 3


def test_the_reference_block_gives_transformers_logits(monkeypatch):
    monkeypatch.setenv("NORMFAST_BACKEND", "reference")
    seen, block = [], Reference.gpt2_block
    monkeypatch.setattr(Reference, "gpt2_block", lambda *x: seen.append(1) or block(*x))
    assert_as_transformers(varied())
    assert_as_transformers(normfast.quantize(varied(n_embd=64)), atol=0.1)
    assert len(seen) == 2 * 2 * 3


def test_large_activations(calls):
    model = varied()
    model.transformer.h[0].mlp.c_fc.bias[:4] = torch.tensor([1e4, -1e4, 12, -12])
    assert_as_transformers(model)
    assert calls


def test_int8_layers(calls):
    assert_as_transformers(normfast.quantize(varied(n_embd=64)), atol=0.1)
    assert calls


def test_weights_that_were_replaced_between_calls_are_the_ones_used():
    model = normfast.patch(varied())
    logits(normfast.generate, model)
    weight = model.transformer.h[1].mlp.c_fc.weight
    weight.data = weight.data.flip(0)
    assert_as_transformers(model)


def test_a_subclass_keeps_its_own_forward():
    class Forbidding(transformers.GPT2LMHeadModel):
        @functools.wraps(transformers.GPT2LMHeadModel.forward)
        def forward(self, **inputs):
            output = super().forward(**inputs)
            output.logits[..., 3:] = -torch.inf
            return output

    model = Forbidding(tiny.model().config).eval()
    assert normfast.generate(model, IDS, do_sample=True, max_new_tokens=5)[:, 7:].max() < 3


def with_a_hook(model):
    model.transformer.h[0].ln_2.register_forward_hook(lambda module, x, y: 2 * y)
    return model


def with_other_forwards(model):
    for block in model.transformer.h:
        block.mlp.act.forward = torch.relu
    return model


def transposed(model):
    for block in model.transformer.h:
        block.mlp.c_fc.weight.data = block.mlp.c_fc.weight.T.contiguous().T
    return model


def with_lora(model):
    config = peft.LoraConfig(target_modules=["c_fc"], fan_in_fan_out=True, init_lora_weights=False)
    return peft.inject_adapter_in_model(config, model).eval()


def with_relu(model):
    return varied(activation_function="relu")


@pytest.mark.parametrize(
    "change", [with_a_hook, with_other_forwards, transposed, with_lora, with_relu]
)
def test_any_other_block_runs_its_own_forward(calls, change):
    assert_as_transformers(change(varied()))
    assert not calls
