"""A model whose code, config or adapter is not what its family's name says."""

import functools
import types

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from transformers import activations, cache_utils, masking_utils
from transformers.integrations import sdpa_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.cohere import modeling_cohere
from transformers.models.gemma import modeling_gemma
from transformers.models.llama import modeling_llama

import normfast
from tests import tiny
from tests.hf.compare import CAUSAL, assert_same, is_fast, prompts, small

pytestmark = pytest.mark.filterwarnings("error::normfast.FallbackWarning")
IDS = torch.arange(3, 13)[None]
CALL = {"input_ids": IDS, "max_new_tokens": 3, "eos_token_id": None}
DETAILS = {"return_dict_in_generate": True, "output_logits": True}


def logits(generate, model):
    return torch.stack(generate(model, **CALL, **DETAILS).logits)


def assert_takes_effect(model, change):
    """The change moves transformers' logits, and normfast's with them, even on a frozen model."""
    before = logits(normfast.generate, normfast.patch(model, frozen=True))
    change()
    expected = logits(type(model).generate, model)
    assert not torch.allclose(before, expected, atol=1e-2)
    assert_close(logits(normfast.generate, model), expected, atol=2e-4, rtol=0)


def halved(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        out = function(*args, **kwargs)
        return (out[0] / 2, *out[1:]) if isinstance(out, tuple) else out / 2

    return wrapper


def near_only(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        window = masking_utils.sliding_window_causal_mask_function(2)
        name = "mask_function" if "mask_function" in kwargs else "and_mask_function"
        return function(*args, **kwargs | {name: window})

    return wrapper


def other_tokens(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        inputs = function(*args, **kwargs)
        return inputs | {"input_ids": inputs["input_ids"] // 2}

    return wrapper


PATCHES = {
    "rotation": (modeling_llama, "apply_rotary_pos_emb", halved),
    "what the rotation calls": (modeling_llama, "rotate_half", halved),
    "another family's": (modeling_llama, "rotate_half", lambda _: modeling_cohere.rotate_half),
    "eager attention": (modeling_llama, "eager_attention_forward", halved),
    "repeat_kv": (modeling_llama, "repeat_kv", halved),
    "mask builder": (modeling_llama, "create_causal_mask", near_only),
    "partial": (
        modeling_llama,
        "create_causal_mask",
        lambda f: functools.partial(f, and_mask_function=masking_utils.sliding_window_overlay(2)),
    ),
    "what the mask builder calls": (masking_utils, "sdpa_mask", near_only),
    "MLP": (modeling_llama.LlamaMLP, "forward", halved),
    "__call__": (modeling_llama.LlamaMLP, "__call__", halved),
    "another family's block": (
        modeling_llama.LlamaDecoderLayer,
        "forward",
        lambda _: modeling_cohere.CohereDecoderLayer.forward,
    ),
    "activation": (activations.SiLUActivation, "forward", halved),
    "linear layer": (nn.Linear, "forward", halved),
    "functional.linear": (functional, "linear", halved),
    "functional.silu": (functional, "silu", halved),
    "cache": (cache_utils.DynamicLayer, "update", halved),
    "inputs": (transformers.GenerationMixin, "prepare_inputs_for_generation", other_tokens),
}


@pytest.mark.parametrize("name", PATCHES)
def test_a_replaced_function_runs_until_it_is_put_back(name):
    (owner, attribute, replace), model = PATCHES[name], small("llama")
    with pytest.MonkeyPatch.context() as patch:
        replacement = replace(getattr(owner, attribute))
        assert_takes_effect(model, lambda: patch.setattr(owner, attribute, replacement))
        assert attribute in normfast.explain(model).reasons[0]
    assert normfast.explain(model).way == "native"


@pytest.mark.parametrize("name", ["table", "torch's", "mask table"])
def test_a_replaced_part_of_sdpa_runs(monkeypatch, name):
    model = small("llama")
    model.set_attn_implementation("sdpa")
    masks, sdpa = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS, "scaled_dot_product_attention"
    change, *arguments = {
        "table": (
            monkeypatch.setitem,
            *(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa"),
            halved(sdpa_attention.sdpa_attention_forward),
        ),
        "torch's": (monkeypatch.setattr, functional, sdpa, halved(getattr(functional, sdpa))),
        "mask table": (
            monkeypatch.setitem,
            *(masks._global_mapping, "sdpa"),
            functools.wraps(masks["sdpa"])(
                lambda **x: near_only(masking_utils.sdpa_mask)(**x | {"allow_is_causal_skip": 0})
            ),
        ),
    }[name]
    assert_takes_effect(model, lambda: change(*arguments))


def test_a_patch_that_is_older_than_the_first_call_runs(monkeypatch):
    monkeypatch.setattr(modeling_gemma.GemmaRMSNorm, "_norm", lambda self, x: x.tanh())
    assert_same(small("gemma"), **CALL)


def test_a_method_or_an_activation_that_is_set_on_one_module_runs():
    model = small("gemma")
    norm = model.model.norm
    assert_takes_effect(
        model, lambda: setattr(norm, "_norm", types.MethodType(halved(type(norm)._norm), norm))
    )
    del norm._norm
    activation = model.model.layers[0].mlp.act_fn
    assert_takes_effect(model, lambda: setattr(activation, "act", lambda x: x.sin()))


def test_a_replaced_loop_runs(monkeypatch):
    model = small("llama")
    monkeypatch.setattr(transformers.GenerationMixin, "_sample", lambda *_, **__: "mine")
    with pytest.warns(normfast.FallbackWarning, match="_sample has been replaced"):
        assert normfast.generate(model, **CALL) == "mine"


def test_training_samples_from_the_replaced_code(monkeypatch):
    model = tiny.model("llama")
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", halved(modeling_llama.LlamaMLP.forward))
    with tiny.policy(model) as policy:
        sampled = policy.complete(tiny.PROMPTS, torch.arange(4)[:, None])
        rows = zip(policy.encode(sampled.prompts), sampled.completion_ids, strict=True)
    expected = torch.cat([tiny.own_logprobs(model, *row) for row in rows])
    assert_close(sampled.logprobs, expected, atol=2e-4, rtol=0)


def sliding(architecture):
    config = {"sliding_window": 4}
    if architecture in ("qwen2", "qwen3", "smollm3", "qwen3_moe"):
        config["use_sliding_window"] = True
    if architecture in ("qwen2", "qwen3", "smollm3", "olmo3", "gemma2", "gemma3_text"):
        config["layer_types"] = ["sliding_attention", "full_attention"]
    return small(architecture, **config)


@pytest.mark.parametrize("architecture", CAUSAL)
def test_a_window_that_is_changed_after_loading_is_used(architecture):
    """In a family with no windows, transformers' cache still follows the config's."""
    model = small(architecture)
    if getattr(model.config, "sliding_window", "none") != "none":
        model = sliding(architecture)
    assert is_fast(model, **CALL)
    assert_takes_effect(model, lambda: setattr(model.config, "sliding_window", 2))


@pytest.mark.parametrize("architecture", ["qwen2", "gemma2"])
def test_layer_types_that_are_changed_after_loading_are_used(architecture):
    model = sliding(architecture)
    assert_takes_effect(model, model.config.layer_types.reverse)


def test_a_window_counts_gaps_whatever_use_sliding_window_says_now():
    model = sliding("qwen3_moe")
    model.config.use_sliding_window = False
    assert_same(model, **CALL, attention_mask=(IDS != 10).long())


def test_attention_that_is_no_longer_causal_is_used():
    model = small("llama")
    model.set_attn_implementation("sdpa")
    layer = model.model.layers[0].self_attn
    assert_takes_effect(model, lambda: setattr(layer, "is_causal", False))


def test_dynamic_rotation_keeps_the_length_that_it_was_built_with():
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    ours, theirs = (
        small("llama", rope_parameters=dict(rope), max_position_embeddings=6) for _ in "ab"
    )
    for model in (ours, theirs):
        model.config.max_position_embeddings = 8
    call = {"input_ids": IDS[:, :4], "max_new_tokens": 5, "eos_token_id": None} | DETAILS
    assert normfast.explain(ours, **call).way == "general"
    assert_close(
        normfast.generate(ours, **call).logits, theirs.generate(**call).logits, atol=2e-4, rtol=0
    )


LAYERS = {"target_modules": ["q_proj", "down_proj"]}
ADAPTERS = {
    "adalora": lambda: peft.AdaLoraConfig(total_step=9, **LAYERS),
    "c3a": lambda: peft.C3AConfig(block_size=8, **LAYERS),
    "fourierft": lambda: peft.FourierFTConfig(n_frequency=9, scaling=9, **LAYERS),
    "hra": lambda: peft.HRAConfig(**LAYERS),
    "ia3": lambda: peft.IA3Config(feedforward_modules=["down_proj"], **LAYERS),
    "ln_tuning": lambda: peft.LNTuningConfig(target_modules=["input_layernorm"]),
    "loha": lambda: peft.LoHaConfig(**LAYERS),
    "lokr": lambda: peft.LoKrConfig(**LAYERS),
    "lora": lambda: peft.LoraConfig(use_dora=True, **LAYERS),
    "lora, as MiCA": lambda: peft.LoraConfig(init_lora_weights="mica", **LAYERS),
    "miss": lambda: peft.MissConfig(r=4, **LAYERS),
    "oft": lambda: peft.OFTConfig(oft_block_size=8, **LAYERS),
    "randlora": lambda: peft.RandLoraConfig(r=4, randlora_alpha=4, **LAYERS),
    "road": lambda: peft.RoadConfig(group_size=8, **LAYERS),
    "shira": lambda: peft.ShiraConfig(r=2, **LAYERS),
    "trainable_tokens": lambda: peft.TrainableTokensConfig(token_indices=[3, 4]),
    "vblora": lambda: peft.VBLoRAConfig(vector_length=8, num_vectors=4, **LAYERS),
    "vera": lambda: peft.VeraConfig(r=4, **LAYERS),
}


def adapted(config):
    config.task_type = "CAUSAL_LM"
    model = peft.get_peft_model(small("llama"), config).eval()
    for parameter in (x for x in model.parameters() if x.requires_grad):
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize("method", ADAPTERS)
def test_an_adapter_that_treats_each_token_alone_runs_packed(method):
    model = adapted(ADAPTERS[method]())
    assert is_fast(model)
    assert_same(model, **prompts(model), max_new_tokens=2)


def test_each_adapter_that_runs_packed_is_tested():
    assert {
        x.partition(",")[0] for x in ADAPTERS
    } == normfast.models.modifications.TOKEN_WISE_ADAPTERS


def test_an_adapter_that_mixes_tokens_runs_the_general_way():
    model = adapted(peft.LilyConfig(r=4, num_B=3, **LAYERS))
    assert_same(model, **prompts(model), max_new_tokens=3)
    assert "peft.tuners.lily" in normfast.explain(model).reasons[0]
