"""Drafts change how often the model is called, and nothing else."""

import copy

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import normfast
from normfast.decoding.draft_length import Draft, DraftLength
from normfast.decoding.drafts import DraftedBatch
from normfast.decoding.packed_batch import PackedBatch
from normfast.generation.generate import FallbackWarning
from normfast.hf import drafting
from tests import tiny
from tests.hf.compare import CAUSAL, assert_same, prompts, small
from tests.hf.test_caches import compare_chats

ENDLESS = {"max_new_tokens": 40, "eos_token_id": None}


def near(model, noise=0.02):
    """A draft model that often agrees."""
    draft = copy.deepcopy(model)
    for parameter in draft.parameters():
        parameter.data += noise * torch.randn_like(parameter)
    return draft


def price(patch, cost):
    """Tiny models all cost the same, so that none would be worth drafting with."""
    start = drafting.DraftModel
    patch.setattr(drafting, "DraftModel", lambda *given: start(*given[:2], cost))


@pytest.fixture(autouse=True)
def cheap(monkeypatch):
    price(monkeypatch, 0.05)


@pytest.fixture
def passes(monkeypatch):
    """The number of tokens in each of the main model's passes after the prompts."""
    counts, edit = [], PackedBatch.edit

    def counting(batch, edits, *, every_token):
        counts.extend([sum(len(x.tokens) for x in edits.values())] * every_token)
        return edit(batch, edits, every_token=every_token)

    monkeypatch.setattr(PackedBatch, "edit", counting)
    return counts


def drafts(kind, model):
    return {"assistant_model": near(model)} if kind == "model" else {"prompt_lookup_num_tokens": 6}


@pytest.mark.parametrize("architecture", CAUSAL)
def test_every_family_gives_transformers_tokens_in_fewer_passes(passes, architecture):
    model = small(architecture)
    arguments = prompts(model) | ENDLESS
    ours = normfast.generate(model, **arguments, assistant_model=near(model, 0.002))
    assert_close(ours, model.generate(**arguments))
    assert 0 < len(passes) < 30


OPTIONS = st.fixed_dictionaries(
    {"max_new_tokens": st.integers(1, 50), "eos_token_id": st.sampled_from([None, 3, [4, 5]])},
    optional={
        "repetition_penalty": st.just(1.3),
        "no_repeat_ngram_size": st.just(3),
        "min_new_tokens": st.just(1),
        "top_k": st.sampled_from([0, 3]),
        "temperature": st.sampled_from([0.3, [0.0, 0.2, 1.0]]),
        "num_return_sequences": st.just(2),
        "return_dict_in_generate": st.just(True),
    },
)


@pytest.mark.parametrize("kind", ["model", "lookup"])
def test_seeded_rows_have_the_tokens_of_plain_decoding(either_way, passes, kind):
    model = small("gemma2")
    extra = drafts(kind, model)

    @settings(max_examples=15)
    @given(OPTIONS, st.integers(0, 99))
    def check(options, seed):
        torch.manual_seed(seed)
        arguments = prompts(model) | options | {"do_sample": True, "seeds": [seed, 1, 2]}
        ours, plain = (normfast.generate(model, **arguments, **x) for x in (extra, {}))
        assert_close(getattr(ours, "sequences", ours), getattr(plain, "sequences", plain))

    check()
    assert max(passes) > 6


@pytest.mark.parametrize("kind", ["model", "lookup"])
def test_on_every_back_end(backend, kind):
    model = small("llama")
    arguments = prompts(model) | {"max_new_tokens": 12, "eos_token_id": 3}
    assert_close(
        normfast.generate(model, **arguments, **drafts(kind, model)), model.generate(**arguments)
    )


def test_a_batch_takes_as_few_passes_as_its_slowest_row(passes):
    model = small("llama")
    arguments = prompts(model, [5] * 4) | ENDLESS | {"do_sample": True, "seeds": range(4)}
    normfast.generate(model, **arguments, assistant_model=near(model))
    assert len(passes) < 24  # rows that waited for one another would need nearly 39


def test_scores_logits_and_the_cache_are_those_of_transformers():
    model = small("llama")
    inputs = prompts(model, [8]) | {"max_new_tokens": 20, "eos_token_id": None}
    assert_same(model, **inputs, prompt_lookup_num_tokens=4)
    helper = near(model)

    def drafted(model, **arguments):
        return normfast.generate(model, **arguments, assistant_model=helper)

    compare_chats(model, transformers.DynamicCache, [drafted] * 3, lengths=(2, 5), eos_token_id=3)


def test_processors_criteria_and_streamers_see_what_they_would_without(passes):
    model, tokenizer = tiny.model("llama"), tiny.tokenizer()
    inputs = tokenizer(tiny.PROMPTS[:2], padding=True, padding_side="left", return_tensors="pt")

    def run(**extra):
        seen = []

        class Recorder:
            def __call__(self, ids, scores):
                seen.append(ids.tolist())
                return scores

            def put(self, ids):
                seen.append(ids.tolist())

            def end(self):
                seen.append(None)

        extra |= {"logits_processor": [Recorder()], "streamer": Recorder(), "tokenizer": tokenizer}
        normfast.generate(model, **inputs, **extra, max_new_tokens=60, stop_strings=["k", "q"])
        return seen

    plain = run()
    assert run(assistant_model=near(model, 0.002)) == plain
    assert 2 * len(passes) < len(plain) - 10


def test_a_quantized_copy_can_draft(passes):
    model = tiny.model("llama", hidden_size=128, intermediate_size=128, initializer_range=0.02)
    arguments = prompts(model, [6]) | ENDLESS
    ours = normfast.generate(model, **arguments, assistant_model=normfast.quantize(model, bits=4))
    assert_close(ours, model.generate(**arguments))
    assert 0 < len(passes) < 30


def test_drafts_stay_within_both_position_tables():
    model = small("gpt2", n_positions=24)
    arguments = prompts(model, [6, 3]) | {"eos_token_id": None, "max_new_tokens": 19}
    for draft in (model, small("gpt2", n_positions=12), small("gpt2", n_positions=4)):
        ours = normfast.generate(model, **arguments, assistant_model=draft)
        assert_close(ours, model.generate(**arguments))
    with pytest.raises(ValueError, match="only 24 positions"):
        normfast.generate(model, **arguments | {"max_new_tokens": 30}, assistant_model=model)


def test_a_broken_draft_model_changes_nothing():
    model = small("llama")
    arguments = prompts(model) | ENDLESS
    ours = normfast.generate(model, **arguments, assistant_model=near(model, torch.nan))
    assert_close(ours, model.generate(**arguments))


def test_drafting_pauses_when_it_does_not_pay_and_a_costly_model_is_never_called(
    monkeypatch, passes, tokens_fed
):
    model = tiny.model("llama")
    arguments = prompts(model, [4]) | {"max_new_tokens": 100, "eos_token_id": None}
    normfast.generate(model, **arguments, assistant_model=tiny.model("llama", seed=1))
    assert len(tokens_fed) < 120 and sum(passes) < 115
    monkeypatch.undo()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(drafting.DraftModel, "propose", lambda *_: pytest.fail("it drafted"))
        normfast.generate(model, **arguments, assistant_model=model)


def test_the_length_follows_the_acceptance_and_the_batch():
    def length(is_accepted, rows=1):
        rule, draft, taken = DraftLength(0.1, [0.6], 20, on_cpu=True), Draft(), 0
        for i in range(60):
            rule.record(0, is_accepted(i))
        rule.begin(rows)
        while taken < 20 and rule.wants_more(draft) and rule.takes(draft, 0):
            taken += 1
        return taken

    assert length(lambda i: False) == 0 < length(lambda i: i % 2) < length(lambda i: i % 8 > 0)
    assert length(lambda i: i > 30) > length(lambda i: i % 8 > 0)
    assert length(lambda i: i % 8 > 0, rows=64) == 0


@pytest.mark.parametrize(
    ("reason", "architecture", "extra"),
    [
        ("beam search", "llama", {"num_beams": 2}),
        ("causal model", "t5", {}),
        ("causal model", "gpt2", {"token_type_ids": torch.ones(3, 7, dtype=torch.int64)}),
    ],
)
def test_explain_says_why_a_call_has_no_drafts(monkeypatch, reason, architecture, extra):
    monkeypatch.setattr(DraftedBatch, "prefill", lambda _: pytest.fail("it drafted"))
    model, lookup = small(architecture), {"prompt_lookup_num_tokens": 3}
    arguments = prompts(model) | extra | {"max_new_tokens": 5}
    assert reason in str(normfast.explain(model, **arguments, **lookup))
    assert_close(normfast.generate(model, **arguments, **lookup), model.generate(**arguments))


def test_the_generation_config_may_ask_for_drafts(passes):
    model = small("llama")
    model.generation_config.prompt_lookup_num_tokens = 4
    assert normfast.explain(model).no_drafts is None
    normfast.generate(model, **prompts(model), **ENDLESS)
    assert passes and model.generation_config.prompt_lookup_num_tokens == 4
    with pytest.raises(ValueError, match="prompt_lookup_num_tokens must be an integer"):
        normfast.generate(model, **prompts(model), prompt_lookup_num_tokens=0)


def test_another_vocabulary_is_left_to_transformers():
    model = small("llama")
    with pytest.warns(FallbackWarning), pytest.raises(ValueError, match="different tokenizers"):
        normfast.generate(model, **prompts(model, [3]), assistant_model=tiny.model("llama"))


@pytest.mark.parametrize("sizes", [(384, 320), (320, 384)])
@pytest.mark.parametrize("tokenizers", [False, True])
def test_a_draft_model_whose_head_is_padded_otherwise_drafts(passes, sizes, tokenizers):
    """Random weights choose spare ids often, and so each model meets ids that the other lacks."""
    model, draft = (tiny.model("llama", vocab_size=384) for _ in sizes)
    for resized, size in zip((model, draft), sizes, strict=True):
        resized.resize_token_embeddings(size)
    arguments = {"input_ids": torch.tensor([[5, sizes[0] - 1, 7]])} | ENDLESS
    extra = {x: tiny.tokenizer() for x in ("tokenizer", "assistant_tokenizer") if tokenizers}
    ours = normfast.generate(model, **arguments, **extra, assistant_model=draft)
    assert_close(ours, model.generate(**arguments))
    assert max(passes) > 1 and len(passes) < 39
