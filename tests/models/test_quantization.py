import inspect
from contextlib import suppress
from copy import deepcopy

import peft
import pytest
import torch
from transformers import PreTrainedModel

import normfast
from normfast.benchmarks.subject import Subject
from normfast.models.quantized_layers import QuantizedLinear, quantized_bits
from tests import tiny

WIDE = {
    "gpt2": {"n_embd": 64},
    "llama": {"hidden_size": 64, "intermediate_size": 96},
    "gemma": {"hidden_size": 64, "intermediate_size": 96},
    "t5": {"d_model": 64, "d_kv": 16, "d_ff": 96},
    "bart": {"d_model": 64},
}
IDS = torch.arange(5, 17).view(2, 6)


def wide(architecture="gpt2"):
    return tiny.model(architecture, **WIDE[architecture])


def logits(model):
    decoder = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    return model(IDS, **decoder).logits.detach()


def error(model, exact):
    return (logits(model) - logits(exact)).norm() / logits(exact).norm()


@pytest.mark.filterwarnings("error::normfast.FallbackWarning")
@pytest.mark.parametrize("architecture", WIDE)
@pytest.mark.parametrize(("bits", "bound"), [(8, 0.1), (4, 0.6)])
def test_a_copy_is_near_its_model_and_runs_on_the_fast_loop(architecture, bits, bound):
    model = wide(architecture)
    before, small = deepcopy(model), normfast.quantize(model, bits)
    assert tiny.same_weights(model, before) and not quantized_bits(model)
    assert isinstance(small.lm_head, QuantizedLinear) and quantized_bits(small) == bits
    assert small.lm_head.weight.bits == 8 and 0 < error(small, model) < bound
    settings = {"attention_mask": torch.ones_like(IDS), "max_new_tokens": 5, "num_beams": 2}
    assert torch.equal(normfast.generate(small, IDS, **settings), small.generate(IDS, **settings))


def test_a_head_with_a_few_huge_inputs_keeps_its_distribution():
    model, states = wide(), torch.randn(20, 64)
    with torch.no_grad():  # as in GPT-2: such an input has nearly the same weight for every token
        weight = model.lm_head.weight.normal_(0, 0.2)
        weight[:, 7], weight[:, 9], states[:, 7] = 0.002 * weight[:, 7] - 0.3, 0.5, 200
    torch.testing.assert_close(
        normfast.quantize(model).lm_head(states), model.lm_head(states), atol=0.08, rtol=0
    )


@pytest.mark.full
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_real_model_keeps_its_distribution(name):
    subject = Subject(name)
    small = normfast.quantize(subject.model)
    exact, low = (x(subject.prompts(2, 128)).logits for x in (subject.model, small))
    assert torch.kl_div(low.log_softmax(-1), exact.softmax(-1)).sum(-1).mean() < 0.02


def test_an_adapter_is_merged():
    config = peft.LoraConfig(
        r=64, lora_alpha=512, target_modules=["q_proj"], init_lora_weights=False
    )
    adapted = peft.get_peft_model(wide("llama"), config).eval()
    small = normfast.quantize(adapted)
    assert error(small, adapted) < error(small, wide("llama")) / 2


def test_a_patched_copy_generates_from_itself():
    small = normfast.quantize(normfast.patch(wide()))
    assert small.generate.__self__ is small


def test_a_hook_still_runs():
    model, calls = wide(), []
    model.lm_head.register_forward_hook(lambda *_: calls.append(1))
    logits(normfast.quantize(model))
    assert calls == [1]


def test_a_cast_leaves_the_packed_weights_alone():
    assert error(normfast.quantize(wide()).bfloat16(), wide()) < 0.15


def test_what_it_cannot_do_is_named(tmp_path):
    small = normfast.quantize(wide())
    with pytest.raises(ValueError, match="save it with its save_pretrained"):
        small.state_dict()
    with pytest.raises(ValueError, match="in int8 already"):
        normfast.quantize(small, bits=4)
    with pytest.raises(ValueError, match="bits must be 8 or 4, got 2"):
        normfast.quantize(wide(), bits=2)
    with pytest.raises(ValueError, match="int8 model is for generation"):
        tiny.train(tmp_path / "run", small)
    with pytest.raises(ValueError, match="takes 64 inputs, got 65"):
        small.lm_head(torch.ones(1, 65))
    with pytest.raises(ValueError, match="only on the CPU"):
        normfast.quantize(wide().to("meta"))


@pytest.mark.parametrize("dtype", ["int8", "int4", "bfloat16"])
def test_a_reward_in_low_precision_is_near_the_exact_one(tmp_path, monkeypatch, dtype):
    monkeypatch.setitem(tiny._SIZES, "hidden_size", 64)
    folder = tiny.save_bert(tmp_path, ["negative", "positive"])
    exact, low = (
        normfast.ClassifierReward(folder, dtype=x)(completions=tiny.PROMPTS)
        for x in ("float32", dtype)
    )
    assert low != exact and low == pytest.approx(exact, abs=0.2 if dtype == "int4" else 0.05)


@pytest.mark.parametrize("architecture", WIDE)
def test_tying_its_weights_changes_nothing(architecture):
    small = normfast.quantize(wide(architecture))
    before = logits(small)
    small.tie_weights()
    small.base_model.tie_weights()
    assert torch.equal(logits(small), before) and "bits=8" in repr(small)


def test_no_method_of_a_transformers_model_changes_it_in_silence():
    small, called = normfast.quantize(wide()), set()
    before = logits(small)
    intended = {"half", "bfloat16", "double", "to_empty", "compile"}
    for name, method in inspect.getmembers(PreTrainedModel, inspect.isfunction):
        parameters = list(inspect.signature(method).parameters.values())[1:]
        needs_more = any(x.default is x.empty and x.kind < x.VAR_POSITIONAL for x in parameters)
        if not (name.startswith("_") or name in intended or needs_more):
            copy = deepcopy(small)
            with suppress(Exception):  # a refusal, or a device that this machine lacks
                getattr(copy, name)()
            assert torch.equal(logits(copy.eval()), before), name
            called.add(name)
    assert {"tie_weights", "init_weights", "initialize_weights", "float"} <= called


@pytest.mark.full
def test_it_can_be_compiled():
    before = logits(small := normfast.quantize(wide()))
    small.compile(backend="aot_eager")
    torch.testing.assert_close(logits(small), before)


def test_what_would_change_its_weights_is_refused():
    small = normfast.quantize(model := wide())
    for method, argument in {
        "resize_token_embeddings": 99,
        "load_state_dict": model.state_dict(),
        "add_adapter": peft.LoraConfig(),
    }.items():
        with pytest.raises(ValueError, match=f"does not support {method}"):
            getattr(small, method)(argument)
    with pytest.raises(ValueError, match="cannot be replaced"):
        small.lm_head.weight = model.lm_head.weight
    with pytest.raises(RuntimeError, match="inference tensor"):
        small.get_input_embeddings().weight[0] = 0
    assert torch.equal(logits(small), logits(normfast.quantize(model)))


@pytest.mark.parametrize("architecture", WIDE)
def test_it_counts_its_weights_and_their_bytes(architecture):
    small = normfast.quantize(model := wide(architecture))
    for options in ({}, {"exclude_embeddings": True}):
        assert small.num_parameters(**options) == model.num_parameters(**options)
    assert small.num_parameters(only_trainable=True) == 0
    assert model.num_parameters() < small.get_memory_footprint() < model.get_memory_footprint()


@pytest.mark.parametrize("architecture", ["gpt2", "gemma"])
def test_a_tied_embedding_gives_the_rows_of_the_output_layer(architecture, dtype):
    model = wide(architecture).to(dtype)
    ours, exact = (x.get_input_embeddings() for x in (normfast.quantize(model), model))
    for found, expected in ((ours(IDS), exact(IDS)), (ours.weight, exact.weight)):
        torch.testing.assert_close(found, expected, atol=expected.abs().max().item() / 80, rtol=0)
    for stray in (-1, model.config.vocab_size):
        with pytest.raises(IndexError):
            ours(torch.tensor([stray]))
