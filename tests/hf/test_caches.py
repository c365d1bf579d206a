"""A cache that the caller passes, or gets back, against what transformers does with it."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.functional import pad
from torch.testing import assert_close
from transformers import DynamicCache, StaticCache

import normfast
from normfast.decoding import row_cache
from normfast.decoding.seq2seq import cache_argument
from tests import architectures
from tests.hf.compare import CAUSAL, assert_same, is_fast, prompts, small

ENDLESS = {"max_new_tokens": 5, "eos_token_id": None}


def theirs(model, **arguments):
    return type(model).generate(model, **arguments)


def assert_same_cache(ours, expected, mask=None):
    assert list(map(type, ours.layers)) == list(map(type, expected.layers))
    assert ours.get_seq_length() == expected.get_seq_length()
    for a, b in zip(ours.layers, expected.layers, strict=True):
        for x, y in ((a.keys, b.keys), (a.values, b.values)):
            assert x.shape == y.shape and x.isfinite().all()
            seen = 1 if mask is None else mask[:, None, -x.shape[2] :, None]
            assert_close(x * seen, y * seen, atol=1e-4, rtol=1e-4)


def chat(model, cache, loops, lengths=(5,), name="past_key_values", **options):
    """Run a turn on each of `loops`. Return the tokens, and the mask of those in the cache."""
    torch.manual_seed(1)
    ids = mask = torch.empty(len(lengths), 0, dtype=torch.int64)
    for generate in loops:
        turn = prompts(model, lengths)
        ids = torch.cat([ids, turn["input_ids"]], 1)
        mask = torch.cat([mask, turn["attention_mask"]], 1)
        arguments = {"input_ids": ids, "attention_mask": mask, name: cache} | ENDLESS | options
        assert generate is theirs or is_fast(model, **arguments)
        ids = generate(model, **arguments)
        mask = pad(mask, (0, ids.shape[1] - mask.shape[1]), value=1)
    return ids, mask[:, :-1]


def compare_chats(model, make_cache, loops=(normfast.generate,) * 3, **options):
    ours, expected = make_cache(), make_cache()
    ids, mask = chat(model, ours, loops, **options)
    options.pop("prefill_chunk_size", None)  # with it, transformers 5.17 reads the history twice
    assert_close(ids, chat(model, expected, [theirs] * len(loops), **options)[0])
    assert_same_cache(ours, expected, mask)


def addresses(cache):
    return [x.untyped_storage().data_ptr() for y in cache.layers for x in (y.keys, y.values)]


def started(model, **options):
    cache = DynamicCache(config=model.config)
    return cache, chat(model, cache, [normfast.generate], **options)[0]


def go_on(model, cache, ids, token, generate=normfast.generate):
    return generate(
        model, input_ids=pad(ids, (0, 2), value=token), past_key_values=cache, **ENDLESS
    )


@pytest.mark.parametrize("architecture", CAUSAL)
def test_a_chat_may_pass_back_and_forth_between_the_loops(architecture):
    model, loops = small(architecture), [normfast.generate] * 2 + [theirs, normfast.generate]
    compare_chats(model, lambda: DynamicCache(config=model.config), loops)


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gemma2"])
def test_an_empty_cache_under_the_new_name(either_way, architecture):
    model = small(architecture)
    compare_chats(model, DynamicCache, name=cache_argument(model))


def test_on_every_back_end(backend):
    model = small("gemma2")
    compare_chats(model, lambda: DynamicCache(config=model.config))


@pytest.mark.parametrize("options", [{}, {"eos_token_id": [3, 4, 5]}, {"prefill_chunk_size": 2}])
def test_a_batch_of_chats_with_padding_in_every_turn(either_way, options):
    compare_chats(small("llama"), DynamicCache, lengths=(1, 6, 3), **options)


def test_beams_go_on_from_a_cache():
    model = small("llama")
    cache, ids = started(model)
    cache.batch_repeat_interleave(3)
    ours = normfast.generate(model, ids, past_key_values=cache, num_beams=3, **ENDLESS)
    assert_close(ours, model.generate(ids, num_beams=3, **ENDLESS))
    cache.batch_select_indices(torch.tensor([0]))
    assert_same_cache(cache, model(ours[:, :-1])[cache_argument(model)])


def test_the_ids_that_the_cache_holds_may_be_left_out():
    model = small("llama")
    cache, ids = started(model)
    arguments = {"attention_mask": torch.ones_like(ids), "past_key_values": cache} | ENDLESS
    assert is_fast(model, input_ids=ids[:, -1:], **arguments)
    new = normfast.generate(model, ids[:, -1:], **arguments)
    assert_close(new, model.generate(ids, **ENDLESS)[:, ids.shape[1] - 1 :])


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_turn_reads_only_what_is_new_and_copies_nothing(tokens_fed, architecture, mode):
    model = small(architecture)
    with mode():
        ids = prompts(model, [9])["input_ids"]
        first = normfast.generate(model, ids, return_dict_in_generate=True, **ENDLESS)
        cache, ids = first[cache_argument(model)], first.sequences
        for _ in range(3):
            before = addresses(cache)
            tokens_fed.clear()
            ids = go_on(model, cache, ids, 7)
            assert addresses(cache) == before and tokens_fed == [3, 1, 1, 1, 1]
    assert_close(go_on(model, cache, ids, 8), go_on(model, None, ids, 8, theirs))


def test_a_cropped_or_deep_copied_cache_goes_on_where_it_lies():
    model = small("llama")
    cache, ids = started(model)
    copied = copy.deepcopy(cache)
    cache.crop(-3)
    for own, history in ((cache, ids[:, :-3]), (copied, ids)):
        before = addresses(own)
        assert_close(go_on(model, own, history, 7), go_on(model, None, history, 7, theirs))
        assert addresses(own) == before


@pytest.mark.parametrize("crop", [0, -3])
@pytest.mark.parametrize("deep", [False, True])
def test_whoever_shares_the_buffer_sees_no_change(crop, deep):
    model = small("llama")
    cache, ids = started(model)
    cache = copy.deepcopy(cache) if deep else cache
    other = copy.copy(cache)
    other.layers = list(map(copy.copy, cache.layers))
    saved = copy.deepcopy(other)
    cache.crop(crop)
    ours = go_on(model, cache, ids[:, : crop or None], 7)
    assert_same_cache(other, saved)
    assert_close(go_on(model, other, ids, 8), go_on(model, None, ids, 8, theirs))
    assert_close(go_on(model, cache, ours, 9), go_on(model, None, ours, 9, theirs))


def test_threads_may_go_on_from_one_history():
    model = small("llama")
    cache, ids = started(model)

    def answer(token):
        own = copy.copy(cache)
        own.layers = list(map(copy.copy, cache.layers))
        return go_on(model, own, ids, token)

    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(answer, range(3, 11)))
    assert_close(answers, [go_on(model, None, ids, token, theirs) for token in range(3, 11)])


def test_it_grows_within_a_call_and_between_calls(monkeypatch, either_way):
    monkeypatch.setattr(row_cache, "_FIRST_STEPS", 1)
    monkeypatch.setattr(row_cache, "_SPARE_SLOTS", 1)
    model = small("llama")
    compare_chats(model, DynamicCache, lengths=(2, 4), max_new_tokens=20)
    assert_same(model, **prompts(model), num_beams=2, max_new_tokens=20, eos_token_id=None)


def test_a_call_that_fails_leaves_the_cache_as_it_was():
    model = small("llama")
    cache, ids = started(model)
    saved = copy.deepcopy(cache)

    def interrupt(sequences, scores):
        if sequences.shape[1] > ids.shape[1] + 1:
            raise KeyboardInterrupt
        return scores

    with pytest.raises(KeyboardInterrupt):
        normfast.generate(
            model, ids, past_key_values=cache, logits_processor=[interrupt], **ENDLESS
        )
    assert_same_cache(cache, saved)


def test_another_models_cache_is_refused():
    cache, ids = started(small("qwen2"))
    with pytest.raises(ValueError, match="the cache is not this model's"):
        go_on(small("llama"), cache, ids, 7)


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_a_static_cache(architecture):
    model = small(architecture)
    arguments = prompts(model, (6, 6)) | ENDLESS | {"cache_implementation": "static"}
    assert is_fast(model, **arguments)
    arguments["return_dict_in_generate"] = True
    expected, name = copy.deepcopy(model.generate(**arguments)), cache_argument(model)
    ours = normfast.generate(model, **arguments)
    assert_close(ours.sequences, expected.sequences)
    assert_same_cache(ours[name], expected[name])

    own = prompts(model, (6,)) | ENDLESS
    passed = {name: StaticCache(config=model.config, max_cache_len=20)}
    assert normfast.explain(model, **own, **passed).way == "general"
    assert_close(normfast.generate(model, **own, **passed), model.generate(**own))


def hooked(architecture):
    model = small(architecture)
    model.lm_head.register_forward_hook(lambda *_: None)
    return model


def dynamic(model):
    return DynamicCache(config=model.config)


def static(model):
    return StaticCache(config=model.config, max_cache_len=30)


KINDS = {
    "native": (lambda: small("llama"), dynamic),
    "native, sliding": (lambda: small("gemma2"), dynamic),
    "general": (lambda: hooked("llama"), dynamic),
    "general, sliding": (lambda: hooked("gemma2"), dynamic),
    "static": (lambda: small("llama"), static),
    "static, sliding": (lambda: small("gemma2"), static),
    "convolutions": (lambda: architectures.model("lfm2"), dynamic),
}
LOGITS = {"return_dict_in_generate": True, "output_logits": True} | ENDLESS


def filled(kind, length):
    """Return a model, a prompt of 9 tokens, and a cache of the first `length` of them."""
    make_model, make_cache = KINDS[kind]
    model, ids = make_model(), torch.arange(3, 12)[None]
    cache = make_cache(model)
    with torch.no_grad():
        model(ids[:, :length], **{cache_argument(model): cache})
    return model, ids, cache


def assert_goes_on(model, ids, cache):
    ours = normfast.generate(model, ids, past_key_values=cache, **LOGITS)
    assert_close(ours.logits, model.generate(ids, **LOGITS).logits, atol=2e-4, rtol=0)
    assert cache.get_seq_length() == ours.sequences.shape[1] - 1


@pytest.mark.parametrize("length", [6, 9])
@pytest.mark.parametrize("kind", KINDS)
def test_a_cache_of_any_kind_is_as_it_was_after_an_interruption(kind, length):
    model, ids, cache = filled(kind, length)

    def interrupt(sequences, scores):
        if sequences.shape[1] > ids.shape[1] + 1:
            raise KeyboardInterrupt
        return scores

    with pytest.raises(KeyboardInterrupt):
        normfast.generate(
            model, ids, past_key_values=cache, logits_processor=[interrupt], **ENDLESS
        )
    assert cache.get_seq_length() == length
    assert_goes_on(model, ids, cache)


@pytest.mark.parametrize("kind", KINDS)
def test_a_cache_may_hold_the_whole_prompt(kind):
    model, ids, cache = filled(kind, 9)
    normfast.explain(model, ids, past_key_values=cache)
    assert cache.get_seq_length() == 9
    assert_goes_on(model, ids, cache)


def test_only_the_last_token_of_a_cached_prompt_is_read_again(tokens_fed):
    assert_goes_on(*filled("native", 9))
    assert tokens_fed[0] == 1


def test_a_cache_that_is_longer_than_the_prompt_is_refused():
    model, ids, cache = filled("native", 9)
    with pytest.raises(ValueError, match="holds 9 tokens, and the prompt has only 7"):
        normfast.generate(model, ids[:, :7], past_key_values=cache, **ENDLESS)
