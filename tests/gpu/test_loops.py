"""`generate` and `train` off the CPU. Run with --device=cuda, or --device=pretend."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers import DynamicCache

import normfast
from normfast.decoding import cache, packed, row_cache
from normfast.decoding.graph import Graphed
from normfast.devices import choose_device
from normfast.generation.generate import FallbackWarning
from normfast.ops import fused_step
from normfast.supervised.classifier import train_classifier
from tests import architectures, tiny
from tests.hf.compare import VOCAB, prompts
from tests.hf.test_drafts import near, price
from tests.hf.test_inputs import embedded, padded

pytestmark = [
    pytest.mark.off_cpu,
    pytest.mark.filterwarnings("error::normfast.FallbackWarning"),
]
DETAILS = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}


def moved(model, device):
    there = copy.deepcopy(model).to(device)
    there.tie_weights()
    return there


def assert_as_on_cpu(model, device, generate=None, **arguments):
    """The CPU's results, by transformers unless another `generate` is given."""
    expected = (generate or type(model).generate)(model, **arguments)
    there = {k: v.to(device) if torch.is_tensor(v) else v for k, v in arguments.items()}
    result = normfast.generate(moved(model, device), **there)
    if torch.is_tensor(expected):
        result, expected = {"sequences": result}, {"sequences": expected}
    assert result["sequences"].device.type == device.type
    for name in expected.keys() - {"cache", "past_key_values"}:
        assert_close(result[name], expected[name], atol=5e-4, rtol=1e-4, check_device=False)


@pytest.mark.parametrize("architecture", tiny.PACKED)
def test_every_architecture_gives_transformers_answer(device, counted, architecture):
    model = tiny.model(architecture, vocab_size=VOCAB)
    arguments = prompts(model) | {"num_beams": 2, "max_new_tokens": 5, "min_new_tokens": 5}
    with counted() as tally:
        assert_as_on_cpu(model, device, **arguments)
    needs_host = model.config.is_encoder_decoder or architecture in ("mixtral", "qwen3_moe")
    assert tally.replays == (0 if needs_host else 3)


@pytest.mark.parametrize("architecture", ["gpt2", "t5"])
@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("extras", [{}, DETAILS | {"repetition_penalty": 1.4}], ids=["", "all"])
def test_rows_that_end_at_different_times(device, architecture, beams, extras):
    model = tiny.model(architecture, vocab_size=VOCAB)
    ends = {"eos_token_id": [1, 5, 9, 11], "pad_token_id": 2, "max_new_tokens": 9}
    assert_as_on_cpu(model, device, **prompts(model), num_beams=beams, **ends, **extras)


@pytest.mark.parametrize("beams", [1, 2])
def test_seeded_samples_are_the_cpus(device, beams):
    model = tiny.model(vocab_size=VOCAB)
    arguments = {"do_sample": True, "seeds": [1, 2, 3], "top_p": [0.5, 0.9, 1.0], "top_k": 9}
    arguments |= prompts(model) | {"num_beams": beams, "max_new_tokens": 8}
    assert_as_on_cpu(model, device, normfast.generate, **arguments)


@pytest.mark.parametrize("search", [{"do_sample": True, "top_p": 0.9}, {"num_beams": 2}], ids=str)
def test_a_step_is_one_replay_and_one_sync(device, counted, search):
    model, tallies = moved(tiny.model(vocab_size=VOCAB), device), []
    inputs = {name: x.to(device) for name, x in prompts(model).items()}
    for length in (4, 4, 10):  # the first loads the back end
        with counted() as tally:
            normfast.generate(
                model, **inputs, **search, min_new_tokens=length, max_new_tokens=length
            )
        tallies.append(tally)
    _, short, long = tallies
    assert (long.syncs - short.syncs, long.replays - short.replays) == (6, 6)


@pytest.mark.parametrize("kind", ["lookup", "model"])
def test_drafts(device, monkeypatch, kind):
    price(monkeypatch, 0.05)
    model = tiny.model("llama", vocab_size=VOCAB)
    arguments = prompts(model) | {"do_sample": True, "seeds": [1, 2, 3], "max_new_tokens": 16}
    arguments |= {"temperature": [0.2, 0.5, 1.0], "eos_token_id": 3}
    drafts = {"prompt_lookup_num_tokens": 4}
    if kind == "model":
        drafts = {"assistant_model": moved(near(model), device)}
    ours = normfast.generate(moved(model, device), **arguments, **drafts)
    assert_close(ours, normfast.generate(model, **arguments))


@pytest.mark.parametrize("kept", ["passed", "frozen"])
def test_a_chat_that_keeps_its_cache(device, monkeypatch, kept):
    monkeypatch.setattr(row_cache, "_FIRST_STEPS", 1)
    monkeypatch.setattr(row_cache, "_SPARE_SLOTS", 1)
    model = tiny.model("gemma2", vocab_size=VOCAB)
    there = normfast.patch(moved(model, device), frozen=kept == "frozen")
    passed = {"past_key_values": DynamicCache(config=model.config)} if kept == "passed" else {}
    ids, endless = prompts(model, (5, 5))["input_ids"], {"eos_token_id": None, "max_new_tokens": 7}
    for _ in range(3):
        asked = torch.cat([ids, ids[:, :2]], 1)
        ids = there.generate(asked, **endless, **passed)
        assert_close(ids, model.generate(asked, **endless))


def test_right_padding_embeddings_and_shared_prefixes(device):
    model = tiny.model("llama", vocab_size=VOCAB)
    alike = torch.randint(3, VOCAB, (1, 20)).repeat(3, 1)
    alike[1, -2:] = 2
    for inputs in (padded(model), embedded(model, padded(model)), {"input_ids": alike}):
        assert_as_on_cpu(model, device, **inputs, max_new_tokens=5)


def test_prompts_are_padded_only_to_the_longest_that_shares_their_launch(device, monkeypatch):
    seen, attend = set(), torch.nn.functional.scaled_dot_product_attention

    def watching(queries, *inputs, **options):
        seen.add((queries.shape[0], queries.shape[2]))
        return attend(queries, *inputs, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watching)
    model = tiny.model("llama", vocab_size=VOCAB)
    assert_as_on_cpu(model, device, **prompts(model, [65, 33, 40]), max_new_tokens=1)
    assert seen == {(1, 65), (2, 40)}


def test_attention_keeps_away_from_cudnn(device, monkeypatch):
    seen, attend = [], torch.nn.functional.scaled_dot_product_attention

    def watching(*inputs, **options):
        seen.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*inputs, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watching)
    model = moved(tiny.model("llama", vocab_size=VOCAB), device)
    normfast.generate(model, **prompts(model, [40]), max_new_tokens=1)
    assert seen == [False] * 2 and torch.backends.cuda.cudnn_sdp_enabled()


def test_a_forward_under_autocast_is_followed(device):
    model, seen = moved(tiny.model("llama", vocab_size=VOCAB), device), []
    if device.type != "cuda":
        pytest.skip("the pretend device has no autocast")
    model.forward = torch.autocast(device.type, torch.bfloat16)(model.forward)
    processors = [lambda ids, scores: seen.append(scores) or scores]
    ids = prompts(model, [5])["input_ids"].to(device)
    normfast.generate(model, ids, max_new_tokens=4, logits_processor=processors)
    assert all(torch.equal(x, x.bfloat16().float()) for x in seen)


def test_a_cache_that_grows_is_captured_again(device, monkeypatch):
    monkeypatch.setattr(cache, "PAGE", 2)
    monkeypatch.setattr(cache, "_STATIC_STEPS", 3)
    model = tiny.model("llama", vocab_size=VOCAB)
    assert_as_on_cpu(model, device, **prompts(model), min_new_tokens=14, max_new_tokens=14)


@pytest.mark.parametrize("cause", ["a hook", "dynamic rope", "data from the host"])
def test_what_a_graph_cannot_hold_runs_without_one(device, counted, monkeypatch, cause):
    monkeypatch.setattr(fused_step, "unavailable", lambda _: "this test is of the packed way")
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 2.0}  # it reads the positions
    options = {"rope_parameters": rope} if cause == "dynamic rope" else {}
    model = tiny.model("llama", vocab_size=VOCAB, **options)
    if cause == "a hook":
        model.model.norm.register_forward_hook(lambda *io: 2 * io[2])
    elif cause == "data from the host":
        monkeypatch.setattr(torch, "rsqrt", lambda x: x.new_tensor([1.0]) / x.sqrt())
    with counted() as tally:
        assert_as_on_cpu(model, device, **prompts(model), min_new_tokens=5, max_new_tokens=5)
    assert tally.replays == 0


SYNCS = {
    "item": lambda x: x.sum().item(),
    "bool": lambda x: bool(x.any()),
    "equal": lambda x: torch.equal(x, x + 1),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "unique": lambda x: x.unique(),
    "bincount": lambda x: x.bincount(),
    "repeat_interleave": lambda x: x.repeat_interleave(x),
    "isin": lambda x: torch.isin(x[:2], x),
    "cpu": lambda x: x.cpu(),
}


@pytest.mark.parametrize("name", SYNCS)
def test_a_step_that_syncs_is_never_captured(device, counted, name):
    """On a real GPU, this also checks the pretend one's list of the ops that sync."""
    x = torch.arange(40, device=device)
    with counted() as tally:
        SYNCS[name](x)
    graph = Graphed(lambda: [SYNCS[name](x), x + 1][1], device)
    assert [graph().sum().item() for _ in range(3)] == [820] * 3
    assert tally.syncs and not graph.captured


def test_the_general_way_and_long_prompts(device, monkeypatch):
    monkeypatch.setattr(packed, "_GPU_CHUNK", 8)
    for model in (architectures.model("lfm2"), tiny.model("gemma2"), tiny.model("mistral")):
        inputs = prompts(model, (3, 21, 2, 3))
        assert_as_on_cpu(model, device, **inputs, num_beams=2, max_new_tokens=4)


@pytest.mark.parametrize(
    "search", [{}, {"num_beams": 2}, {"num_beams": 2, "do_sample": True}], ids=str
)
def test_a_bad_row_is_the_cpus_error(device, search):
    model = tiny.model(vocab_size=VOCAB)
    model.transformer.wpe.weight.data[8] = torch.nan  # the second row is the first to get there
    model, inputs = moved(model, device), prompts(model)
    with pytest.raises(ValueError, match=r"row 1\b.* has a NaN"):
        normfast.generate(model, **inputs, **search, min_new_tokens=4, max_new_tokens=4)


def test_a_bad_setting_for_a_row_is_named(device):
    model = moved(tiny.model(vocab_size=VOCAB), device)
    with pytest.raises(ValueError, match=r"top_p must be .* in row 2"):
        normfast.generate(model, **prompts(model), do_sample=True, top_p=[1, 1, 7], max_length=9)


def test_inputs_on_the_cpu_are_answered_there(device):
    model = tiny.model(vocab_size=VOCAB)
    there, arguments = moved(model, device), prompts(model) | {"max_new_tokens": 4}
    assert_close(normfast.generate(there, **arguments), model.generate(**arguments))
    with pytest.raises(FallbackWarning, match="expect tensors on cpu"):
        normfast.generate(there, **arguments, logits_processor=[transformers.LogitNormalization()])


@pytest.mark.parametrize("objective", ["rloo", "peng"])
def test_training_follows_the_cpus(device, counted, tmp_path, objective):
    settings = {"objective": objective, "learning_rate": 1e-3, "eval_samples": 2}
    expected = tiny.train(tmp_path / "cpu", **settings)
    tiny.train(tmp_path / "there", device=device, steps=2, **settings)
    with counted() as tally:
        result = tiny.train(tmp_path / "there", device=device, resume=True, **settings)
    assert result.model.device.type == device.type and tally.replays
    assert result.samples == expected.samples
    for ours, theirs in zip(result.report["history"], expected.report["history"], strict=True):
        assert ours | {"seconds": 0} == pytest.approx(theirs | {"seconds": 0}, rel=1e-2, abs=1e-3)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "there/model")
    assert tiny.same_weights(saved, result.model.cpu())


@pytest.mark.parametrize(
    ("trainable", "precision"), [("lora", "fp32"), ("all", "fp16"), ("lora", "bf16")]
)
def test_more_weights_learn_in_each_precision(device, tmp_path, trainable, precision):
    settings = {"trainable": trainable, "precision": precision, "learning_rate": 1e-3}
    settings |= {"gradient_checkpointing": True, "micro_batch_size": 5, "device": device}
    tiny.train(tmp_path, tiny.model("llama"), steps=1, **settings)
    result = tiny.train(tmp_path, tiny.model("llama"), steps=2, resume=True, **settings)
    assert all(record["gradient_norm"] > 0 for record in result.report["history"])
    assert result.model.device.type == (device.type if precision == "fp32" else "cpu")
    assert not tiny.same_weights(result.model.cpu(), tiny.model("llama"))


def test_what_is_loaded_by_name_goes_to_the_gpu(device, tmp_path):
    assert choose_device().type == device.type and choose_device("cpu").type == "cpu"
    folder = tiny.save_model(tmp_path / "model")
    assert tiny.train(tmp_path / "run", folder, steps=1).model.device.type == device.type

    (tmp_path / "data.csv").write_text("text,label\n" + "ann helps.,1\nann robs.,0\n" * 4)
    encoder = str(tiny.save_bert(tmp_path / "encoder"))
    train_classifier([tmp_path / "data.csv"], tmp_path / "judge", encoder=encoder, lora_rank=2)
    here, there = (normfast.ClassifierReward(tmp_path / "judge", device=d) for d in ("cpu", None))
    assert there.model.device.type == device.type
    texts = {"completions": ["bo helps.", "bo robs a man."]}
    assert there(**texts) == pytest.approx(here(**texts), abs=1e-4)


def test_the_other_stages_follow_the_cpus(device, tmp_path):
    corpus, results = tmp_path / "corpus.txt", []
    corpus.write_text("\n".join(tiny.PROMPTS))
    start, quiet = tiny.save_model(tmp_path / "start"), {"progress": False}
    for where in ("cpu", device):
        out, quiet["device"] = tmp_path / str(where), where
        tuned = normfast.finetune(start, corpus, out / "domain", eval_corpus=corpus, **quiet)
        tiny.train(out / "run", out / "domain", trainable="one-head", steps=1, device=where)
        judged = {"prompts": corpus, "judge": tiny.likes_e, "max_new_tokens": 4, "samples": 2}
        report = normfast.evaluate(start, out / "run/model", out / "result", **judged, **quiet)
        results.append(
            [tuned["perplexity"]["after"], *(g["after"] for g in report["evaluation"]["guards"])]
        )
    assert results[1] == pytest.approx(results[0], rel=1e-2)
