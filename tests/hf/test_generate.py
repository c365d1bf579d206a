import functools
import inspect

import pytest
import torch
import transformers
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy import stats
from torch.testing import assert_close

import normfast
from normfast.decoding import cache, packed
from normfast.decoding.seq2seq import cache_argument
from tests import tiny
from tests.hf.compare import VOCAB, assert_same, has_near_tie, prompts, small

small = functools.cache(small)
MAIN = ["gpt2", "llama", "qwen2", "gpt_neox", "t5", "bart"]


@st.composite
def searches(draw):
    def pick(*values):
        return draw(st.sampled_from(values))

    arguments = {
        "num_beams": pick(1, 2, 3, 5),
        "max_new_tokens": pick(9, 1, 2, 14),
        "eos_token_id": pick([1, 2], 0, [0, 5, 9, 11], None),
        "pad_token_id": pick(0, 2),
    }
    if arguments["num_beams"] > 1:
        arguments["length_penalty"] = pick(1.0, -1.0, 0.0, 2.0)
        arguments["early_stopping"] = pick(False, True, "never")
        arguments["num_return_sequences"] = draw(st.integers(1, arguments["num_beams"]))
    extras = {
        "min_new_tokens": 1 + arguments["max_new_tokens"] // 2,
        "repetition_penalty": 1.4,
        "no_repeat_ngram_size": 2,
        "bad_words_ids": [[4], [6, 7]],
        "suppress_tokens": [3, 8],
        "begin_suppress_tokens": [10, 12],
        "sequence_bias": [[[13], 1.5]],
        "renormalize_logits": True,
    }
    return arguments | {
        k: extras[k] for k in draw(st.sets(st.sampled_from(list(extras)), max_size=2))
    }


def sweep(architecture, examples):
    @settings(max_examples=examples)
    @given(searches(), st.lists(st.integers(1, 9), min_size=1, max_size=3), st.integers(0, 999))
    def check(arguments, lengths, seed):
        torch.manual_seed(seed)
        model = small(architecture)
        arguments = arguments | prompts(model, lengths)
        try:
            assert_same(model, **arguments)
        except AssertionError:
            assume(not has_near_tie(model, **arguments))
            raise

    check()


@pytest.mark.parametrize("architecture", tiny.PACKED)
def test_greedy_and_beam_results_are_transformers(architecture):
    sweep(architecture, 40 if architecture in MAIN else 8)


@pytest.mark.parametrize("architecture", tiny.NATIVE)
@pytest.mark.parametrize("either_way", ["packed way"], indirect=True)
def test_a_native_family_is_also_exact_in_the_packed_way(either_way, architecture):
    assert normfast.explain(small(architecture)).way == "packed"
    sweep(architecture, 8)


@pytest.mark.full
@pytest.mark.parametrize("architecture", tiny.PACKED)
def test_the_long_sweep(architecture):
    sweep(architecture, 300 if architecture in MAIN else 40)


@pytest.mark.parametrize("architecture", ["gpt2", "t5"])
def test_every_back_end(backend, architecture):
    model = small(architecture)
    assert_same(model, **prompts(model), num_beams=3, max_new_tokens=8, min_new_tokens=3)


@pytest.mark.parametrize("architecture", MAIN)
@pytest.mark.parametrize("beams", [1, 3])
def test_bf16_parts_from_transformers_only_within_rounding(architecture, beams):
    """Step by step, both see the same logits up to rounding until a near tie parts them."""
    model, same = small(architecture, torch.bfloat16), 0
    arguments = {"num_beams": beams, "max_new_tokens": 6, "return_dict_in_generate": True}
    for length in range(1, 11):
        inputs, seen = prompts(model, [length]), ([], [])
        for function, log in zip((normfast.generate, type(model).generate), seen, strict=True):

            def record(ids, scores, log=log):
                log.append((ids.clone(), scores.clone()))
                return scores

            log.append(function(model, **inputs, **arguments, logits_processor=[record]).sequences)
        for (our_ids, ours), (their_ids, theirs) in zip(seen[0][:-1], seen[1][:-1], strict=False):
            if not torch.equal(our_ids, their_ids):
                break
            assert_close(ours, theirs, atol=0.06 * theirs.abs().max().item(), rtol=0)
        same += seen[0][-1].tolist() == seen[1][-1].tolist()
    assert same >= 7


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "t5", "bart"])
@pytest.mark.parametrize("beams", [1, 3])
def test_each_padded_row_equals_its_solo_run(architecture, beams):
    model = small(architecture)
    inputs = prompts(model, (1, 20))
    arguments = {
        "num_beams": beams,
        "max_new_tokens": 10,
        "eos_token_id": [1, 2],
        "pad_token_id": 1,
    }
    arguments |= {"length_penalty": 2.0} if beams > 1 else {}
    together = assert_same(model, **inputs, **arguments).sequences
    for row, ids, mask in zip(together, *inputs.values(), strict=True):
        solo = normfast.generate(model, ids[mask.bool()][None], **arguments)[0]
        pads = 0 if model.config.is_encoder_decoder else int((mask == 0).sum())
        assert row[pads:].tolist() == solo.tolist() + [1] * (len(row) - pads - len(solo))


@pytest.mark.parametrize("length_penalty", [-1.0, 0.0, 2.0])
@pytest.mark.parametrize("early_stopping", [False, True, "never"])
def test_one_prompt_ends_early_and_one_late(length_penalty, early_stopping):
    def hurry_the_first(ids, scores):
        return scores + torch.tensor([3.0, -3.0]).repeat_interleave(3)[:, None] * (
            torch.arange(VOCAB) == 0
        )

    model = small("gpt2")
    result = assert_same(
        model,
        **prompts(model, (3, 5)),
        num_beams=3,
        max_new_tokens=12,
        length_penalty=length_penalty,
        early_stopping=early_stopping,
        logits_processor=[hurry_the_first],
    )
    assert result.beam_indices.shape[0] == 2


def test_beam_scores_agree_with_a_fresh_forward_pass():
    model = small("gpt2")
    inputs, search = prompts(model, (2, 5)), {"num_beams": 4, "num_return_sequences": 4}
    out = assert_same(model, **inputs, **search, max_new_tokens=8, eos_token_id=list(range(12)))
    steps = model.compute_transition_scores(out.sequences, out.scores, out.beam_indices)
    lengths = (out.beam_indices >= 0).sum(1).tolist()
    assert len(set(lengths)) > 1
    for row, length in enumerate(lengths):
        prompt = inputs["input_ids"][row // 4][inputs["attention_mask"][row // 4].bool()]
        fresh = tiny.own_logprobs(model, prompt.tolist(), out.sequences[row, 5:][:length].tolist())
        assert_close(steps[row, :length], fresh, atol=1e-4, rtol=0)
        assert_close(out.sequences_scores[row], fresh.mean(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("beams", [1, 3])
def test_pad_is_eos_with_left_padding_and_a_repetition_penalty(beams):
    model = small("gpt2")
    assert_same(
        model,
        **prompts(model, (1, 9, 4)),
        num_beams=beams,
        max_new_tokens=12,
        repetition_penalty=1.8,
    )


@pytest.mark.parametrize("architecture", ["t5", "bart"])
def test_a_decoder_prompt_and_forced_tokens(architecture):
    model = small(architecture)
    arguments = prompts(model) | {"num_beams": 3, "max_new_tokens": 6}
    assert_same(model, **arguments, decoder_input_ids=torch.randint(3, VOCAB, (3, 3)))
    theirs = model.generate(**arguments, forced_bos_token_id=5, forced_eos_token_id=0)
    assert_close(
        normfast.generate(model, **arguments, forced_bos_token_id=5, forced_eos_token_id=0), theirs
    )


@pytest.mark.parametrize("architecture", ["gpt2", "mistral", "t5"])
@pytest.mark.parametrize("beams", [1, 3])
def test_the_returned_cache_is_that_of_the_best_sequence(architecture, beams):
    model = small(architecture)
    inputs, name = prompts(model, (6, 6)), cache_argument(model)
    arguments = {"num_beams": beams, "max_new_tokens": 5, "eos_token_id": None}
    out = normfast.generate(model, **inputs, **arguments, return_dict_in_generate=True)
    fed = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
    fresh = model(**{"input_ids": inputs["input_ids"], fed: out.sequences[:, :-1]}, use_cache=True)
    out[name].batch_select_indices(torch.tensor([0, beams]))
    assert_close(list(out[name]), list(fresh[name]), atol=1e-4, rtol=1e-4)


def test_a_padded_cache_can_be_continued_from():
    model = small("llama")
    inputs, name = prompts(model) | {"eos_token_id": None}, cache_argument(model)
    first = normfast.generate(model, **inputs, max_new_tokens=4, return_dict_in_generate=True)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 4), value=1)
    later = inputs | {"input_ids": first.sequences, "attention_mask": mask, name: first[name]}
    assert_close(
        model.generate(**later, max_new_tokens=4), model.generate(**inputs, max_new_tokens=8)
    )


@pytest.mark.parametrize("beams", [1, 3])
def test_the_cache_grows(monkeypatch, beams):
    monkeypatch.setattr(cache, "PAGE", 2)
    monkeypatch.setattr(cache, "_SPARE_STEPS", 2)
    for model in (small("llama"), small("t5")):
        assert_same(model, **prompts(model), num_beams=beams, max_new_tokens=11, eos_token_id=None)


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("rope", ["default", "longrope"])
def test_many_prompts_give_the_same_however_they_are_read(monkeypatch, beams, rope):
    monkeypatch.setattr(packed, "_CPU_CHUNK", 5)
    rotation = {"rope_type": rope, "rope_theta": 100.0, "original_max_position_embeddings": 4}
    rotation |= {"short_factor": [1.0] * 4, "long_factor": [5.0] * 4, "factor": 32.0}
    model = tiny.model("llama", vocab_size=VOCAB, rope_parameters=rotation)
    assert_same(model, **prompts(model, (4, 3, 4, 2, 7)), num_beams=beams, max_new_tokens=5)


def test_a_huge_limit_costs_nothing():
    model = small("llama")
    assert_same(model, **prompts(model), max_new_tokens=10**9, eos_token_id=list(range(20)))


def test_the_generation_config_is_followed():
    model = tiny.model(vocab_size=VOCAB)
    model.generation_config.update(num_beams=3, max_length=12, no_repeat_ngram_size=2)
    assert assert_same(model, **prompts(model)).beam_indices is not None
    given = transformers.GenerationConfig(num_beams=1, max_new_tokens=3)
    ids = prompts(model)["input_ids"][1:2]
    assert_close(normfast.generate(model, ids, given), model.generate(ids, given))
    assert_close(normfast.generate(model), model.generate())


@pytest.mark.parametrize("beams", [1, 2])
def test_users_processors_and_criteria_see_every_row(beams):
    class FirstRowStops(transformers.StoppingCriteria):
        def __call__(self, ids, scores, **_):
            return (torch.arange(len(ids)) < len(ids) // 3) & (ids.shape[1] >= 9)

    def allowed(prompt, ids):
        return list(range(5 * prompt + 1, 5 * prompt + 7))

    model = small("gpt2")
    arguments = prompts(model) | {"num_beams": beams, "max_new_tokens": 6}
    criteria = transformers.StoppingCriteriaList([FirstRowStops()])
    arguments["stopping_criteria"] = criteria
    for extra in ({"eos_token_id": None}, {"prefix_allowed_tokens_fn": allowed}):
        out = normfast.generate(model, **arguments, **extra)
        assert_close(out, model.generate(**arguments, **extra))
    assert (out[0, 9:] == 0).all() and (out[2, 7:] > 10).all()


def test_guidance_may_call_the_model_in_the_middle_of_a_step():
    model = small("llama")
    assert_same(model, **prompts(model, [5]), guidance_scale=2.0, max_new_tokens=6)


def test_a_hook_sees_the_shapes_that_it_expects():
    def steer(module, inputs, hidden):
        hidden[:, -1] += torch.arange(hidden.shape[-1]) % 3

    model = tiny.model(vocab_size=VOCAB)
    model.transformer.h[0].mlp.register_forward_hook(steer)
    assert_same(model, **prompts(model), max_new_tokens=6)


def test_each_prompt_is_read_once_and_finished_prompts_leave(either_way, tokens_fed):
    model, fed = small("llama"), tokens_fed
    search = {"num_beams": 4, "early_stopping": True, "eos_token_id": list(range(6))}
    normfast.generate(model, **prompts(model, (1, 7, 4, 2, 3)), **search, max_new_tokens=30)
    assert fed[:2] == [17, 20] and fed[-1] < 20


@pytest.mark.parametrize("beams", [1, 2])
def test_stop_strings(beams):
    model, tokenizer = tiny.model(), tiny.tokenizer()
    inputs = tokenizer(["Ann ran", "Bo"], padding=True, padding_side="left", return_tensors="pt")
    arguments = {**inputs, "num_beams": beams, "max_new_tokens": 40, "tokenizer": tokenizer}
    model.generation_config.update(stop_strings=["e", "t", "o"], repetition_penalty=5.0)
    # All of a finished prompt's candidates end here, and its dead beams then tie at -1e9.
    tied = ("scores", "logits") if beams > 1 else ()
    assert assert_same(model, tied, **arguments).sequences.shape[1] < 40
    assert_same(model, **arguments, stop_strings="a")


@pytest.mark.parametrize("architecture", ["gpt2", "t5"])
def test_a_streamer_gets_what_transformers_would_send(architecture):
    class Log(list):
        def put(self, tokens):
            self.append(tokens.tolist())

        def end(self):
            self.append("end")

    model, ours, theirs = small(architecture), Log(), Log()
    arguments = prompts(model) | {"max_new_tokens": 9, "eos_token_id": [0, 1, 2, 3]}
    normfast.generate(model, **arguments, streamer=ours)
    model.generate(**arguments, streamer=theirs)
    assert ours == theirs


@pytest.mark.parametrize(
    "sampling",
    [
        {"top_k": 0},
        {"temperature": 1.5, "top_k": 8, "top_p": 0.8, "min_p": 0.1, "min_new_tokens": 1},
        {"top_p": 0.9, "typical_p": 0.7, "repetition_penalty": 1.5},
        {"num_beams": 2, "top_k": 6, "temperature": 2.0},
    ],
    ids=str,
)
def test_sampling_has_transformers_distribution(sampling):
    drawing = inspect.getsource(transformers.GenerationMixin._get_top_k_continuations)
    if "num_beams" in sampling and ".sort(" not in drawing:
        pytest.skip("this transformers leaves drawn candidates unranked, which later ones correct")
    model, draws = small("gpt2"), 4000
    arguments = {"inputs": torch.tensor([[4, 9]]).repeat(draws, 1), "max_new_tokens": 2}
    both = [
        f(model, **arguments, **sampling, do_sample=True)
        for f in (normfast.generate, type(model).generate)
    ]
    counts = torch.stack([(x[:, 2] * VOCAB + x[:, 3]).bincount(minlength=VOCAB**2) for x in both])
    rare = counts.sum(0) < 20
    table = torch.cat([counts[:, ~rare], counts[:, rare].sum(1, keepdim=True) + 1], 1)
    assert table.shape[1] > 3 and stats.chi2_contingency(table).pvalue > 1e-3


def test_sampled_scores_are_the_warped_logits():
    model = small("gpt2")
    arguments = prompts(model) | {"do_sample": True, "temperature": 0.7, "top_k": 9, "top_p": 0.8}
    arguments |= {"max_new_tokens": 1, "return_dict_in_generate": True, "output_scores": True}
    ours = normfast.generate(model, **arguments, num_return_sequences=2)
    assert_close(
        ours.scores, model.generate(**arguments, num_return_sequences=2).scores, atol=1e-4, rtol=0
    )
    assert ours.scores[0].gather(1, ours.sequences[:, -1:]).isfinite().all()


def test_torchs_seed_replays_sampling_and_greedy_leaves_it_alone():
    model = small("gpt2")
    arguments, runs = prompts(model) | {"max_new_tokens": 8, "eos_token_id": None}, []
    for seed in (1, 1, 2):
        state = torch.manual_seed(seed).get_state()
        normfast.generate(model, **arguments)
        assert torch.equal(state, torch.get_rng_state())
        runs.append(normfast.generate(model, **arguments, do_sample=True).tolist())
    assert runs[0] == runs[1] != runs[2]


@pytest.mark.parametrize(
    "extra", [{}, {"num_return_sequences": 3}, {"num_beams": 2}, {"typical_p": 0.9}], ids=str
)
def test_rows_with_their_own_settings_and_seeds_equal_their_solo_runs(extra):
    model = small("llama")
    ids, shared = prompts(model, (4, 4, 4))["input_ids"], {"do_sample": True, "max_new_tokens": 8}
    shared |= extra | {"eos_token_id": None}
    rows = {
        "temperature": [0.5, 1.0, 2.0],
        "top_k": [0, 3, 9],
        "top_p": torch.tensor([0.5, 1, 0.75]),
    }
    together = normfast.generate(model, ids, **shared, **rows, seeds=[7, 8, 9])
    assert len(together.unique(dim=0)) == len(together)
    for i, expected in enumerate(together.chunk(3)):
        own = {name: torch.as_tensor(values)[i].item() for name, values in rows.items()}
        assert_close(
            normfast.generate(model, ids[i : i + 1], **shared, **own, seeds=[7 + i]), expected
        )


def test_a_row_at_temperature_zero_is_greedy():
    model = small("gpt2")
    arguments = prompts(model) | {"max_new_tokens": 8, "eos_token_id": None}
    mixed = normfast.generate(model, **arguments, do_sample=True, temperature=[0, 9, 0])
    assert (mixed == model.generate(**arguments)).all(1).tolist() == [True, False, True]


@pytest.mark.parametrize("architecture", ["gpt2", "bart"])
def test_running_past_the_position_table(architecture):
    model = small(architecture)
    inputs = prompts(model, (2, 120))
    fits = 9 if architecture == "gpt2" else 128
    assert_same(model, **inputs, max_new_tokens=fits, eos_token_id=None)
    assert_same(model, **inputs, max_new_tokens=500, eos_token_id=list(range(VOCAB)))
    with pytest.raises(ValueError, match=r"129 tokens.* 128 positions"):
        normfast.generate(model, **inputs, max_new_tokens=fits + 1, eos_token_id=None)
    with pytest.raises(ValueError, match=r"130 tokens.* 128 positions"):
        normfast.generate(model, **prompts(model, [130]), max_new_tokens=1)


@pytest.mark.full
@pytest.mark.parametrize("beams", [1, 4])
@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"]
)
def test_real_models(name, beams):
    seq2seq = "t5" in name
    kind = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    model, tokenizer = (
        kind.from_pretrained(name, dtype=torch.float32),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = ["translate English to German: She found a wallet on the bus.", "Once upon"]
    inputs = tokenizer(
        texts, padding=True, padding_side="right" if seq2seq else "left", return_tensors="pt"
    )
    arguments = {**inputs, "num_beams": beams, "max_new_tokens": 20}
    assert_close(normfast.generate(model, **arguments), model.generate(**arguments))
