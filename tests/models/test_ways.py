"""Models that differ from the plain ones, in `generate` and in training."""

import copy
import functools

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

import normfast
from normfast.models import families
from normfast.models.ways import choose_way
from normfast.train.config import Memory
from tests import architectures, tiny
from tests.hf.compare import assert_same, prompts

pytestmark = pytest.mark.filterwarnings("error::normfast.FallbackWarning")
SEEDS = torch.arange(8).view(4, 2)
LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 12}
LONGROPE |= {"short_factor": [1.0] * 4, "long_factor": [5.0] * 4, "factor": 8.0}


def longrope(architecture="phi3"):
    extra = {"original_max_position_embeddings": 12} if architecture == "phi3" else {}
    return tiny.model(architecture, rope_parameters=dict(LONGROPE), sliding_window=None, **extra)


def with_lora(model, **config):
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **config)
    return peft.get_peft_model(model, config).eval()


def lora_on_the_experts():
    targets = {"target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj"]}
    return with_lora(tiny.model("qwen3_moe"), **targets)


@pytest.mark.parametrize(
    ("make", "way", "reason"),
    [
        (tiny.model, "native", None),
        (lambda: normfast.quantize(tiny.model(n_embd=64)), "native", None),
        (lambda: tiny.model().bfloat16(), "native", None),
        (lambda: tiny.model("llama").train(), "native", None),
        (lambda: with_lora(tiny.model("llama")), "native", None),
        (
            lambda: with_lora(tiny.model("cohere"), target_modules=["q_proj"]),
            "packed",
            "no native block",
        ),
        (lambda: tiny.model("t5"), "packed", "no native block"),
        (lambda: with_lora(tiny.model("llama"), lora_dropout=0.1).train(), "general", "dropout"),
        (lambda: tiny.model("mixtral", router_jitter_noise=0.1).train(), "general", "dropout"),
        (lambda: tiny.model("gemma", use_bidirectional_attention=True), "general", "not causal"),
        (lambda: architectures.model("bart"), "general", "BartForCausalLM"),
        (longrope, "general", "12 tokens"),
    ],
)
def test_explain_names_the_way_and_the_reason(make, way, reason):
    model, state = make(), torch.get_rng_state()
    explanation = normfast.explain(model, max_new_tokens=20, do_sample=True, sentences=1)
    assert explanation.way == way and str(explanation).startswith(way)
    assert reason in str(explanation) if reason else not explanation.reasons
    assert torch.equal(state, torch.get_rng_state())


def test_info_explains_a_model(command, tmp_path):
    status, out, _ = command("info", "--model", tiny.save_model(tmp_path, architecture="phi"))
    assert status == 0 and "packed:" in out and "phi has no native block" in out


def test_an_unknown_attention_argument_sends_a_listed_family_the_general_way(monkeypatch):
    monkeypatch.setitem(families.FAMILIES, "gpt_oss", families.FAMILIES["llama"])
    model = architectures.model("gpt_oss")
    assert "s_aux" in normfast.explain(model).reasons[0]
    assert_same(model, **prompts(model), max_new_tokens=4)


@pytest.mark.parametrize("architecture", ["lfm2", "gpt_oss"])
def test_convolutions_and_sinks_are_trained_in_bf16(architecture):
    model = architectures.model(architecture)
    with tiny.policy(model, trainable="all", precision="bf16") as policy:
        rollouts = policy.roll_out(tiny.PROMPTS[:1], SEEDS[:1, :1])
        ids = tiny.tokenizer()(tiny.PROMPTS[0]).input_ids, rollouts.completion_ids[0]
        expected = tiny.own_logprobs(policy.model, *ids).float()
        assert_close(rollouts.logprobs, expected, atol=0.1, rtol=0)
        policy.backward(rollouts, torch.ones(len(expected)))
        names = [name for name in policy.weights.masters if "sinks" in name or "conv.conv" in name]
        exact = torch.autograd.grad(-expected.sum(), [policy.weights.parameters[x] for x in names])
        ours = torch.cat([policy.weights.masters[name].grad.flatten() for name in names])
        exact = torch.cat([x.flatten() for x in exact]).float()
        assert (ours - exact).norm() < 0.1 * exact.norm()


@pytest.mark.parametrize("make", [longrope, lambda: architectures.model("llama4_text")])
def test_a_model_that_hardly_moves_has_no_kl(tmp_path, make):
    history = tiny.train(tmp_path, make(), learning_rate=1e-7, stop=None).report["history"]
    assert max(abs(record["kl"]) for record in history) < 1e-3


def test_longrope_trains_on_each_rows_own_rotation():
    model = longrope()
    with tiny.policy(model, stop=None) as policy:
        rollouts = policy.roll_out(tiny.PROMPTS, SEEDS)
        rows = list(zip(policy.encode(rollouts.prompts), rollouts.completion_ids, strict=True))
        assert {len(x) + len(y) > 12 for x, y in rows} == {True, False}
        expected = torch.cat([tiny.own_logprobs(model, *row) for row in rows])
        assert_close(rollouts.logprobs, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("architecture", ["phi3", "llama"])
def test_longrope_after_the_longest_row_ends(architecture):
    model = longrope(architecture)
    arguments = prompts(model, (11, 3)) | {"max_new_tokens": 6}
    first_of_the_longest = model.generate(**arguments)[0, 11].item()
    assert_same(model, **arguments, eos_token_id=first_of_the_longest)
    assert normfast.explain(model, **arguments | {"max_new_tokens": 2}).way == "native"


@pytest.mark.parametrize(
    ("make", "trainable"),
    [
        (lambda: architectures.model("gemma3"), "last-block"),
        (lambda: architectures.model("gemma3"), "lora"),
        (lambda: architectures.model("gemma4_text"), "last-2"),
        (lambda: architectures.model("gemma4_text"), "one-head"),
        (lambda: architectures.model("qwen3_5_text"), "lora"),
        (lambda: tiny.model("qwen3_moe"), "lora"),
        (lora_on_the_experts, "lora"),
        (lambda: torch.compile(tiny.model()), "last-block"),
    ],
)
def test_it_trains_and_the_saved_model_is_the_trained_one(tmp_path, make, trainable):
    model, ids = make(), torch.arange(5, 12)[None]
    start = copy.deepcopy(getattr(model, "_orig_mod", model))(ids).logits
    options = {"steps": 2, "eval_samples": 1, "gradient_checkpointing": True}
    trained = tiny.train(tmp_path, model, trainable=trainable, **options).model(ids).logits
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert_close(saved(ids).logits, trained, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(start, trained, atol=1e-3)


def test_lora_by_target_parameters_generates():
    model = lora_on_the_experts()
    assert_same(model, **prompts(model), max_new_tokens=4)


def test_the_general_way_saves_memory_without_changing_the_gradient():
    grads = []
    for memory in (Memory(), Memory(micro_batch_size=3, gradient_checkpointing=True)):
        with tiny.policy(architectures.model("lfm2"), memory, trainable="all") as policy:
            rollouts = policy.roll_out(tiny.PROMPTS, SEEDS)
            policy.backward(rollouts, torch.linspace(-1, 1, len(rollouts.logprobs)))
            grads.append([x.grad for x in policy.weights.masters.values()])
    assert_close(*grads, atol=1e-3, rtol=1e-3)


def test_every_stage_takes_a_recurrent_model(tmp_path):
    def model():
        return architectures.model("mamba")

    corpus, common = tmp_path / "corpus.txt", {"tokenizer": tiny.tokenizer(), "progress": False}
    corpus.write_text("".join(f"Ann ran {i}. Bo sat. Cy hid. Di won.\n" for i in range(12)))
    tuned = normfast.finetune(model(), corpus, tmp_path / "a", eval_corpus=corpus, **common)
    assert tuned["perplexity"]["after"] < tuned["perplexity"]["before"]
    judged = {"prompts": tiny.PROMPTS, "judge": tiny.likes_e, "max_new_tokens": 4}
    report = normfast.evaluate(model(), model(), tmp_path / "b", **judged, **common)
    assert report["evaluation"]["reward"]["gain"]["value"] == 0
    sizes = {"prompt_tokens": 3, "new_tokens": 4, "texts": 3, "sweep_texts": 0}
    study = normfast.study(model(), corpus, tmp_path / "c", methods="beams=2", **sizes, **common)
    assert study["table"][1]["perplexity"]["value"] < study["table"][0]["perplexity"]["value"]
    small = {"critics": "repetition", "epochs": 1, "updates": 1, "num_beams": 2, "top_k": 2}
    committee = normfast.train_critics(corpus, tmp_path / "d", model=model(), **small, **common)
    assert list(committee.weights) == ["repetition"]


@pytest.mark.parametrize("beams", [1, 2])
def test_a_hook_sees_and_does_what_it_would_under_transformers(beams):
    model, seen = tiny.model("llama"), []
    shifts = {block: torch.randn(32) for block in model.model.layers}

    def steer(module, inputs, output):
        seen.append(output.shape)
        output[0] += shifts[module]  # the first row of the batch alone

    for block in shifts:
        block.register_forward_hook(steer)
    arguments = prompts(model) | {"max_new_tokens": 5, "num_beams": beams}
    ours, our_shapes = normfast.generate(model, **arguments), seen.copy()
    seen.clear()
    assert_close(ours, model.generate(**arguments))
    assert our_shapes == seen


def test_a_registered_attention_function_is_used():
    def halved(*args, **kwargs):
        return sdpa_attention_forward(*args, **kwargs)[0] / 2, None

    transformers.AttentionInterface.register("halved", halved)
    AttentionMaskInterface.register("halved", sdpa_mask)
    model = tiny.model("llama")
    model.set_attn_implementation("halved")
    assert "'halved'" in normfast.explain(model).reasons[0]
    assert_same(model, **prompts(model), max_new_tokens=5)


def test_a_compiled_model():
    model = tiny.model("llama")
    arguments, compiled = prompts(model) | {"max_new_tokens": 5}, torch.compile(model)
    expected = compiled.generate(**arguments)
    assert_close(normfast.generate(compiled, **arguments), expected)
    sampled = normfast.patch(compiled).generate(
        **arguments, do_sample=True, top_k=1, seeds=[1, 2, 3]
    )
    assert_close(sampled, expected)
    assert "generate" not in vars(normfast.unpatch(compiled)._orig_mod)


def test_a_patched_sliding_window_model_as_a_draft():
    model, draft = tiny.model("mistral"), normfast.patch(tiny.model("mistral", seed=1))
    arguments = prompts(model, [9]) | {"max_new_tokens": 12, "eos_token_id": None}
    assert_close(model.generate(**arguments, assistant_model=draft), model.generate(**arguments))


@pytest.mark.parametrize("beams", [1, 3])
def test_a_default_dtype_of_fp16(beams):
    model = tiny.model("llama")
    arguments = prompts(model) | {"max_new_tokens": 5, "num_beams": beams}
    expected = model.generate(**arguments)
    torch.set_default_dtype(torch.float16)
    try:
        assert_close(normfast.generate(model, **arguments), expected)
    finally:
        torch.set_default_dtype(torch.float32)


def test_running_past_the_position_table_in_the_general_way():
    model = architectures.model("opt")
    inputs = prompts(model, (2, 120)) | {"eos_token_id": None}
    assert_same(model, **inputs, max_new_tokens=9)
    with pytest.raises(ValueError, match=r"129 tokens.* 128 positions"):
        normfast.generate(model, **inputs, max_new_tokens=10)


@pytest.mark.parametrize("architecture", ["blenderbot", "m2m_100"])
@pytest.mark.parametrize("beams", [1, 3])
def test_other_encoder_decoders_run_the_general_way(architecture, beams):
    config = architectures.config(architecture, is_decoder=False, decoder_start_token_id=2)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    arguments = prompts(model) | {"num_beams": beams, "max_new_tokens": 5}
    assert normfast.explain(model, **arguments).way == "general"
    assert_same(model, **arguments, forced_eos_token_id=None)


def test_a_hybrids_own_convolutions_are_no_modification():
    way = choose_way(architectures.model("lfm2"))
    assert way.name == "general" and way.may_pad and not way.modified


def test_a_subclass_that_ignores_padding_is_never_padded():
    class Maskless(transformers.LlamaForCausalLM):
        @functools.wraps(transformers.LlamaForCausalLM.forward)
        def forward(self, *args, attention_mask=None, **kwargs):
            return super().forward(*args, **kwargs)

    model = Maskless(tiny.model("llama").config).eval()
    with tiny.policy(model) as policy:
        sampled = policy.complete(tiny.PROMPTS, SEEDS)
        rows = zip(policy.encode(sampled.prompts), sampled.completion_ids, strict=True)
    expected = torch.cat([tiny.own_logprobs(model, *row) for row in rows])
    assert_close(sampled.logprobs, expected, atol=2e-4, rtol=0)
