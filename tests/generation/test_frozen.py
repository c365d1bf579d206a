"""`patch(model, frozen=True)`."""

import copy
import multiprocessing
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from peft.utils.hotswap import hotswap_adapter
from torch.nn.functional import pad
from torch.testing import assert_close

import normfast
from normfast.decoding import prefixes, row_cache
from tests import tiny
from tests.hf.compare import CAUSAL, prompts, small
from tests.models.test_ways import longrope

ENDLESS = {"max_new_tokens": 4, "eos_token_id": None}
SYSTEM = torch.arange(3, 23)[None]


def frozen(model, **options):
    return normfast.patch(model, frozen=True, **options)


def plain(model, ids=SYSTEM, **arguments):
    return type(model).generate(model, input_ids=ids, **ENDLESS | arguments)


def read(model, fed, ids=SYSTEM):
    """Check the answer and its logits, and return how many of the prompt's tokens were read."""
    fed.clear()
    details = {"return_dict_in_generate": True, "output_logits": True}
    ours = model.generate(input_ids=ids, **ENDLESS, **details)
    assert_close(ours.logits, plain(model, ids, **details).logits, atol=1e-4, rtol=1e-4)
    return fed[0]


@pytest.mark.parametrize("architecture", CAUSAL)
def test_a_system_prompt_and_the_chat_so_far_are_not_read_again(tokens_fed, architecture):
    model = frozen(small(architecture))
    answer = model.generate(SYSTEM, **ENDLESS)
    assert read(model, tokens_fed, pad(answer, (0, 2), value=2)) == 3
    assert read(model, tokens_fed, pad(SYSTEM[:, :15], (0, 4), value=1)) == 4
    assert read(model, tokens_fed) == 1


def test_each_chat_of_a_batch_is_kept_even_if_it_ends_early(either_way, tokens_fed):
    model, ends = frozen(small("llama")), list(range(8))
    ids = prompts(model, [6] * 8)["input_ids"]
    answers = model.generate(ids, max_new_tokens=40, eos_token_id=ends).tolist()
    lengths = [next((i for i in range(6, 45) if row[i] in ends), 45) for row in answers]
    assert len(set(lengths)) > 2
    for row, length in zip(answers, lengths, strict=True):
        assert read(model, tokens_fed, torch.tensor([row[: length + 1]])) == 1


def with_lora():
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["k_proj"])
    config.init_lora_weights = False
    model = peft.get_peft_model(small("llama"), config)
    model.add_adapter("other", copy.deepcopy(config))
    return model.eval()


def keys(model):
    return model.get_base_model().model.layers[0].self_attn.k_proj


def hook_for_a_call(model):
    with keys(model).register_forward_hook(lambda *_: None):
        model.generate(input_ids=SYSTEM, **ENDLESS)


CHANGES = {
    "in place": lambda model: keys(model).weight.detach().mul_(2),
    "new data": lambda model: setattr(keys(model).weight, "data", keys(model).weight * 2),
    "dtype": lambda model: model.half().float(),
    "adapter": lambda model: model.set_adapter("other"),
    "scaling": lambda model: keys(model).set_scale("default", 3),
    "merged": lambda model: model.merge_adapter(),
    "disabled": lambda model: model.base_model.disable_adapter_layers(),
    "hook": hook_for_a_call,
    "patch": frozen,
    "unpatch": lambda model: normfast.patch(normfast.unpatch(model)),
    "thaw": normfast.patch,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_drops_what_was_kept(tokens_fed, change):
    model = frozen(with_lora())
    assert [read(model, tokens_fed) for _ in range(2)] == [20, 1]
    CHANGES[change](model)
    assert read(model, tokens_fed) == 20


def fused_step(model, _):
    model(input_ids=SYSTEM, labels=SYSTEM).loss.backward()
    torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 0.1, fused=True).step()


def fused_step_on_one_value(model, _):
    weight = keys(model).weight.requires_grad_()
    weight.grad = torch.zeros_like(weight)
    weight.grad[3, 7] = 1
    torch.optim.SGD([weight], 2.0, fused=True).step()


def hotswap(model, folder):
    model.save_pretrained(folder, selected_adapters=["other"])
    hotswap_adapter(model, folder / "other", "default", torch_device="cpu")


def block(model):
    return model.get_base_model().model.layers[0]


UNCOUNTED = {
    "fused step": fused_step,
    "fused step on one value": fused_step_on_one_value,
    "hotswap": hotswap,
    "data": lambda model, _: keys(model).weight.data.mul_(2),
    "a head's rows": lambda model, _: keys(model).weight.data[8:].zero_(),
    "a head's columns": lambda model, _: block(model).self_attn.o_proj.weight.data[:, 8:16].zero_(),
    "a value of a norm": lambda model, _: block(model).input_layernorm.weight.data[5].add_(3),
    "a buffer": lambda model, _: model.get_base_model().model.rotary_emb.inv_freq.data.mul_(2),
    "a module's setting": lambda model, _: setattr(block(model).self_attn, "scaling", 2.0),
    "a transposition": lambda model, _: setattr(
        weight := block(model).self_attn.o_proj.weight, "data", weight.data.T
    ),
}


@pytest.mark.parametrize("change", UNCOUNTED)
def test_a_change_that_torch_does_not_count_is_seen(tokens_fed, tmp_path, change):
    model = frozen(with_lora())
    assert [read(model, tokens_fed) for _ in range(2)] == [20, 1]
    UNCOUNTED[change](model, tmp_path)
    assert [read(model, tokens_fed) for _ in range(2)] == [20, 1]


def test_a_write_to_one_tokens_embedding_is_seen(tokens_fed):
    model = frozen(tiny.model("llama"))
    read(model, tokens_fed)
    model.get_input_embeddings().weight.data[SYSTEM[0, 4]].neg_()
    assert [read(model, tokens_fed) for _ in range(2)] == [16, 1]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32])
def test_samples_by_address_are_those_that_torch_reads_on_a_gpu(dtype):
    from normfast.models import weight_samples

    x = torch.randint(256, (70, 90)).to(dtype)
    for tensor in (x, x.T, x[3:, ::2], x[:2, :3], x[:, 5], x[4], x[1, 1], x[0].expand(9, -1)):
        assert weight_samples.sample_weights([tensor]).values == weight_samples._read_with_torch(
            [tensor]
        )


@pytest.mark.parametrize("shape", [(576, 576), (192, 576), (1024, 4096), (4096, 4096), (768, 2304)])
def test_the_samples_reach_each_heads_rows_and_columns(shape):
    from normfast.models.weight_samples import sample_weights

    sampled = sample_weights([torch.arange(shape[0] * shape[1], dtype=torch.int32).view(shape)])
    places = torch.frombuffer(bytearray(sampled.values), dtype=torch.int32)
    assert len((places // shape[1] // 64).unique()) == shape[0] // 64
    assert len((places % shape[1] // 64).unique()) == shape[1] // 64


def test_a_change_of_config_is_seen(tokens_fed):
    model = frozen(small("mistral"))
    read(model, tokens_fed)
    model.config.sliding_window = 2
    assert [read(model, tokens_fed) for _ in range(2)] == [20, 1]


def test_a_change_to_a_quantized_weight_is_seen(tokens_fed):
    model = frozen(normfast.quantize(small("llama", hidden_size=64, intermediate_size=64)))
    model.generate(SYSTEM, **ENDLESS)
    model.model.layers[0].mlp.down_proj.weight.scales.data.mul_(3)
    tokens_fed.clear()
    assert_close(model.generate(SYSTEM, **ENDLESS), frozen(model).generate(SYSTEM, **ENDLESS))
    assert tokens_fed[0] == 20


def test_training_another_model_drops_nothing(tokens_fed):
    model = frozen(small("llama"))
    read(model, tokens_fed)
    fused_step(small("llama"), None)
    assert read(model, tokens_fed) == 1


def test_longrope_reads_a_prefix_once_even_after_a_long_call(either_way, tokens_fed):
    model = frozen(longrope())
    assert [read(model, tokens_fed, SYSTEM[:, :6]) for _ in range(2)] == [6, 1]
    frequencies = model.model.rotary_emb.inv_freq.clone()
    long = model.generate(SYSTEM, **ENDLESS)
    assert torch.equal(model.model.rotary_emb.inv_freq, frequencies)  # which threads share
    assert_close(long, plain(model))
    assert read(model, tokens_fed, SYSTEM[:, :6]) == 1


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (normfast.decoding.frozen, "fingerprint"),
        (prefixes, "_copy"),
        (row_cache.RowCache, "_adopt"),
    ],
)
def test_a_child_generates_after_a_fork_in_the_middle_of_another_threads_call(
    monkeypatch, owner, name
):
    model, function = frozen(small("llama")), getattr(owner, name)
    expected, entered, forked = plain(model), threading.Event(), threading.Event()

    def pause(*args):
        if not entered.is_set():
            entered.set()
            forked.wait()
        return function(*args)

    def answer():
        result = model.generate(SYSTEM, **ENDLESS, return_dict_in_generate=True)
        assert_close(result.sequences, expected)

    monkeypatch.setattr(owner, name, pause)
    child = multiprocessing.get_context("fork").Process(target=answer)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(answer)
        entered.wait(60)
        child.start()
        forked.set()
        call.result()
    child.join(20)
    child.kill()
    assert child.exitcode == 0


def test_autocast_and_inference_mode(tokens_fed):
    model = frozen(small("gpt2"))
    with torch.inference_mode():
        model.generate(SYSTEM[:, :10], **ENDLESS)
    assert read(model, tokens_fed) <= 10
    with torch.autocast("cpu"):
        model.generate(SYSTEM, **ENDLESS)
    assert read(model, tokens_fed) == 20


def test_nothing_is_kept_unless_frozen_or_by_a_copy(tokens_fed):
    model = normfast.patch(small("llama"))
    assert [read(model, tokens_fed) for _ in range(2)] == [20, 20]
    read(frozen(model), tokens_fed)
    for copied in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert [read(copied, tokens_fed) for _ in range(2)] == [20, 1]


def test_inputs_whose_keys_do_not_follow_from_their_ids_are_not_kept(tokens_fed):
    model = frozen(small("llama"))
    model.generate(inputs_embeds=torch.randn(1, 24, 32), **ENDLESS)
    mask = pad(torch.ones_like(SYSTEM), (0, 2))
    model.generate(pad(SYSTEM, (0, 2)), attention_mask=mask, **ENDLESS)
    assert read(model, tokens_fed) == 20
    indices = {"input_ids": torch.arange(20)[None], "attention_mask": torch.ones(1, 20).long()}
    tokens_fed.clear()
    model.generate(**indices, **ENDLESS)
    assert tokens_fed[0] == 20


@pytest.mark.parametrize("tokens", [0, 7, 60])
def test_threads_share_it_within_its_budget(tokens):
    budget = tokens * (2 * 2 * 16 * 4 + 256)
    model, rng = frozen(tiny.model("llama"), cache_bytes=budget), random.Random(0)
    systems = [rng.choices(range(3, 300), k=12) for _ in range(4)]
    rows = [
        torch.tensor([rng.choice(systems) + rng.choices(range(3, 6), k=rng.randrange(4))])
        for _ in range(40)
    ]

    def answer(ids):
        result = model.generate(ids, **ENDLESS)
        assert model.generate.frozen.prefixes(model).nbytes <= budget
        return result

    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(answer, rows))
    assert_close(answers, [plain(model, ids) for ids in rows])
    assert model.generate.frozen.prefixes(model).nbytes == budget


def test_what_was_used_least_recently_goes_first(tokens_fed):
    model = frozen(tiny.model("llama"), cache_bytes=50 * 512)
    a, b, c = (SYSTEM + 30 * i for i in range(3))
    assert [read(model, tokens_fed, x) for x in (a, b, a, c, a)] == [20, 20, 1, 20, 1]
    assert read(model, tokens_fed, b) > 10


def test_an_interruption_while_it_stores_leaves_nothing_wrong(monkeypatch, tokens_fed):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = frozen(small("llama"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(prefixes, "_copy", interrupt)
        model.generate(SYSTEM, **ENDLESS)
    assert read(model, tokens_fed) == 20


def test_a_negative_budget_is_refused():
    with pytest.raises(ValueError, match="cache_bytes must be an integer of at least 0"):
        frozen(small("llama"), cache_bytes=-1)
