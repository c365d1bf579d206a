"""The native way, and its reference implementation, against transformers."""

import copy
import functools

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import normfast
from normfast.decoding import native
from normfast.models.native import NativeModel, NotNative
from normfast.ops.cpu import BUILDS, Cpu
from tests import tiny

IDS = torch.arange(5, 35).view(3, 10)
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0}
YARN |= {"original_max_position_embeddings": 32}
SLIDING = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
BOTH_KINDS = {"layer_types": ["sliding_attention", "full_attention"]}
VARIANTS = [
    ("gpt2", {"n_embd": 21, "n_head": 3, "n_inner": 101, "layer_norm_epsilon": 0.1}),
    ("gpt2", {"n_inner": 5, "scale_attn_by_inverse_layer_idx": True, "scale_attn_weights": False}),
    ("gpt2", {"activation_function": "gelu"}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 20, "rms_norm_eps": 0.1}),
    ("llama", {"rope_parameters": YARN, "tie_word_embeddings": True}),
    ("qwen2", SLIDING),
    ("qwen3", SLIDING),
    ("smollm3", {"no_rope_layers": [1, 0], **BOTH_KINDS, **SLIDING}),
    ("gemma2", {"query_pre_attn_scalar": 3}),
    ("gemma3_text", {**BOTH_KINDS, "final_logit_softcapping": 1.5}),
    ("phi3", {"partial_rotary_factor": 0.5}),
    ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False, "rotary_pct": 1.0}),
    ("granite", {"embedding_multiplier": 3.0, "residual_multiplier": 0.3, "logits_scaling": 2.0}),
]


@pytest.fixture
def calls(monkeypatch):
    """The number of tokens in each native call."""
    seen, run = [], Cpu._run_blocks
    monkeypatch.setattr(Cpu, "_run_blocks", lambda *x, **y: seen.append(len(x[2])) or run(*x, **y))
    return seen


def varied(architecture="gpt2", **config):
    """With biases and norms that are not zeros and ones."""
    model = tiny.model(architecture, **copy.deepcopy(config)).requires_grad_(False)
    for parameter in (x for x in model.parameters() if x.dim() == 1):
        parameter += 0.3 * torch.randn_like(parameter)
    return model


def with_lora(model, name="default", **config):
    config = {"target_modules": "all-linear", "r": 3, "init_lora_weights": False} | config
    by_input = model.config.model_type == "gpt2"
    config = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=by_input, **config)
    return peft.get_peft_model(model, config, name).eval()


def logits(generate, model, ids=IDS, new=4):
    settings = {"max_new_tokens": new, "return_dict_in_generate": True, "output_logits": True}
    settings |= {"attention_mask": torch.ones_like(ids), "eos_token_id": None}
    return torch.stack(generate(model, input_ids=ids, **settings).logits)


def assert_as_transformers(model, atol=1e-4, **sizes):
    expected = logits(type(model).generate, model, **sizes)
    assert_close(logits(normfast.generate, model, **sizes), expected, atol=atol, rtol=0)


@pytest.mark.parametrize(("architecture", "config"), [(x, {}) for x in tiny.NATIVE] + VARIANTS)
def test_every_build_and_the_reference_give_transformers_logits(
    monkeypatch, calls, architecture, config
):
    model = varied(architecture, **config)
    for isa in BUILDS:
        monkeypatch.setenv("NORMFAST_CPU_ISA", isa)
        assert_as_transformers(model)
    monkeypatch.setenv("NORMFAST_BACKEND", "reference")
    assert_as_transformers(model)
    assert calls == [30, 3, 3, 3] * len(BUILDS)  # one call for each step


@pytest.mark.parametrize("architecture", tiny.NATIVE)
def test_unmerged_lora(calls, architecture):
    assert_as_transformers(with_lora(varied(architecture)))
    assert calls


def test_the_adapters_that_peft_would_apply_are_the_ones_used(calls):
    model = with_lora(varied("llama"), use_rslora=True)
    other = peft.LoraConfig(target_modules=["v_proj", "up_proj"], r=5, init_lora_weights=False)
    model.add_adapter("other", other)
    model.eval().base_model.set_adapter(["default", "other"])
    assert_as_transformers(model)
    with model.disable_adapter():
        assert_as_transformers(model)
    model.base_model.set_adapter("other")
    assert_as_transformers(model)
    model.merge_adapter()
    assert_as_transformers(model)
    assert len(calls) == 4 * 4


def test_adapters_on_the_embeddings_and_the_head(calls):
    assert_as_transformers(with_lora(varied("llama"), target_modules=["embed_tokens", "lm_head"]))
    assert_as_transformers(with_lora(varied("llama"), modules_to_save=["lm_head"]))
    assert len(calls) == 2 * 4


@pytest.mark.parametrize("architecture", tiny.NATIVE)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_near_to_fp32_as_transformers_own(
    calls, architecture, dtype, monkeypatch
):
    monkeypatch.setattr(Cpu, "prefers_torch", lambda *_: False)  # on any processor
    model, ids = varied(architecture).to(dtype), torch.randint(tiny.VOCAB, (16, 12))
    exact = logits(type(model).generate, copy.deepcopy(model).float(), ids, 1)
    ours, theirs = (logits(x, model, ids, 1) for x in (normfast.generate, type(model).generate))
    assert calls and (ours - exact).norm() <= (theirs - exact).norm()


def test_fp32_adapters_on_a_bf16_model(calls):
    model = with_lora(varied("llama").bfloat16())
    assert {p.dtype for p in model.parameters()} == {torch.float32, torch.bfloat16}
    exact = logits(type(model).generate, copy.deepcopy(model).float(), new=1)
    ours, theirs = (logits(x, model, new=1) for x in (normfast.generate, type(model).generate))
    assert calls and (ours - exact).norm() <= (theirs - exact).norm()


@pytest.mark.parametrize("architecture", ["llama", "mistral", "gemma2"])
def test_a_prompt_in_chunks_and_a_cache_that_grows(calls, monkeypatch, architecture):
    monkeypatch.setattr(native, "_CHUNK", 200)
    model = varied(architecture, max_position_embeddings=1024)
    assert_as_transformers(model, ids=torch.randint(tiny.VOCAB, (1, 501)), new=280, atol=3e-4)
    assert calls[:4] == [200, 200, 101, 1]


def test_a_row_does_not_depend_on_its_batch_or_the_threads(set_threads):
    model = varied("llama", hidden_size=128, max_position_embeddings=1024).bfloat16()
    ids = torch.randint(tiny.VOCAB, (7, 530))
    set_threads(2)
    together = logits(normfast.generate, model, ids)
    for threads in (1, 3, 5):
        set_threads(threads)
        assert torch.equal(logits(normfast.generate, model, ids[4:5]), together[:, 4:5])


def test_prompts_are_read_the_packed_way_where_torchs_product_is_faster(calls, monkeypatch):
    monkeypatch.setattr(Cpu, "prefers_torch", lambda self, weight, rows: rows > 3)
    monkeypatch.setattr(native, "_NARROW", 0)
    assert_as_transformers(varied("qwen3"))
    assert calls == [3, 3, 3]


def test_dynamic_rotation_starts_afresh_after_a_long_call(calls):
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    model = varied("llama", rope_parameters=rope, max_position_embeddings=20)
    expected = logits(type(model).generate, model)
    model(torch.arange(60)[None])
    assert_close(logits(normfast.generate, model), expected, atol=1e-4, rtol=0)
    assert calls


def test_large_activations(calls):
    model = varied()
    model.transformer.h[0].mlp.c_fc.bias[:4] = torch.tensor([1e4, -1e4, 12, -12])
    assert_as_transformers(model)
    assert calls


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("architecture", ["gpt2", "qwen3"])
def test_quantised_layers(calls, architecture, bits):
    model = normfast.quantize(varied(architecture, hidden_size=64, intermediate_size=96), bits)
    assert_as_transformers(model, atol=0.1)
    assert calls


def test_weights_that_were_replaced_between_calls_are_the_ones_used(calls):
    model = normfast.patch(varied())
    logits(normfast.generate, model)
    for block in model.transformer.h:  # in the other layout, too
        block.mlp.c_fc.weight.data = block.mlp.c_fc.weight.flip(0).T.contiguous().T
    assert_as_transformers(model)
    assert len(calls) == 2 * 4


def test_training_samples_natively(calls):
    with tiny.policy(varied("llama"), trainable="lora") as policy:
        policy.roll_out(tiny.PROMPTS, torch.arange(8).view(4, 2))
    assert len(calls) > 1


def test_a_subclass_keeps_its_own_forward():
    class Forbidding(transformers.GPT2LMHeadModel):
        @functools.wraps(transformers.GPT2LMHeadModel.forward)
        def forward(self, **inputs):
            output = super().forward(**inputs)
            output.logits[..., 3:] = -torch.inf
            return output

    model = Forbidding(tiny.model().config).eval()
    assert normfast.generate(model, IDS, do_sample=True, max_new_tokens=5)[:, 10:].max() < 3


def swapped(path, module, architecture="llama"):
    model = varied(architecture)
    model.set_submodule(path, module)
    return model


def with_a_hook():
    model = varied()
    model.transformer.h[0].ln_2.register_forward_hook(lambda module, x, y: 2 * y)
    return model


def with_another_forward():
    model = varied()
    model.transformer.h[1].mlp.act.forward = torch.relu
    return model


def strided():
    model = varied("llama")
    model.model.layers[0].mlp.up_proj.weight.data = torch.randn(48, 64)[:, ::2]
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (with_a_hook, "hook"),
        (with_another_forward, "forward"),
        (strided, "dense"),
        (lambda: varied("smollm3", **BOTH_KINDS, sliding_window=3), "sliding window"),
        (lambda: varied(activation_function="relu"), "ReLU"),
        (lambda: with_lora(varied("llama"), use_dora=True), "Linear"),
        (
            lambda: with_lora(varied("llama", attention_bias=True, mlp_bias=True), lora_bias=True),
            "Linear",
        ),
        (lambda: swapped("model.layers.1.mlp", nn.Linear(32, 32)), "Linear"),
        (lambda: swapped("model.layers.0.input_layernorm", nn.Identity()), "Identity"),
        (lambda: swapped("model.norm", varied("gemma").model.norm), "GemmaRMSNorm"),
        (lambda: swapped("model.norm", nn.LayerNorm(32, elementwise_affine=False)), "plain"),
        (lambda: swapped("transformer.h.0.mlp.dropout", nn.Tanh(), "gpt2"), "Tanh"),
        (lambda: swapped("transformer.drop", nn.Tanh(), "gpt2"), "Tanh"),
    ],
)
def test_any_other_model_runs_its_own_modules(calls, make, reason):
    model = make()
    assert reason in normfast.explain(model).reasons[0]
    assert_as_transformers(model)
    assert not calls


@pytest.mark.parametrize("path", ["self_attn.k_proj", "self_attn.o_proj", "mlp.down_proj"])
def test_a_weight_of_the_wrong_shape_never_reaches_the_kernel(calls, path):
    model = swapped(f"model.layers.1.{path}", nn.Linear(32, 24))
    with pytest.raises((RuntimeError, ValueError)):
        logits(normfast.generate, model)
    assert not calls


def test_a_repeated_block_and_a_head_elsewhere_never_reach_the_kernel():
    repeated, split = varied("llama"), varied("llama")
    repeated.model.layers[1] = repeated.model.layers[0]
    split.lm_head.to("meta")
    for model, reason in ((repeated, "share an attention layer"), (split, "on one device")):
        with pytest.raises(NotNative, match=reason):
            NativeModel(model)
