import re

import pytest
import torch
import transformers
from scipy import stats

import normfast
from tests import tiny

PROMPTS = ["Ann finds a wallet. She", "Hi", "Bo is late."]


def generate(model, prompts=PROMPTS, **arguments):
    """The new tokens, or the whole output if it is asked for."""
    tokenizer = tiny.tokenizer()
    side = "right" if model.config.is_encoder_decoder else "left"
    inputs = tokenizer(prompts, padding=True, padding_side=side, return_tensors="pt")
    inputs.pop("token_type_ids", None)
    arguments = {"max_new_tokens": 6, "tokenizer": tokenizer} | arguments
    output = normfast.generate(model, **inputs, **arguments)
    start = 1 if model.config.is_encoder_decoder else inputs.input_ids.shape[1]
    return output[:, start:] if isinstance(output, torch.Tensor) else output


def count_e(prompts, completions):
    return [text.count("e") for text in completions]


@pytest.mark.parametrize("architecture", ["gpt2", "t5"])
@pytest.mark.parametrize("eos_bias", [0, 3])
def test_with_no_weight_and_no_luck_it_is_beam_search(committee, architecture, eos_bias):
    model = tiny.terse_model(eos_bias) if architecture == "gpt2" else tiny.model(architecture)
    shared = {"num_beams": 3, "do_sample": False, "early_stopping": True, "num_return_sequences": 2}
    silent = dict.fromkeys(committee.weights, 0)
    ours = generate(model, critics=committee, critic_weights=silent, **shared)
    assert torch.equal(ours, generate(model, **shared))


def test_a_results_score_is_its_logprob_and_its_critics_scores(committee):
    model, tokenizer = tiny.model(), tiny.tokenizer()
    critics = [committee, count_e]
    details = {"return_dict_in_generate": True, "output_scores": True, "length_penalty": 0.0}
    output = generate(model, critics=critics, num_return_sequences=2, min_new_tokens=6, **details)
    contexts = [ids for ids in tokenizer(PROMPTS).input_ids for _ in range(2)]
    texts = output.sequences[:, -6:].tolist()
    logprobs = [tiny.own_logprobs(model, *x).sum() for x in zip(contexts, texts, strict=True)]
    expected = torch.stack(logprobs) + normfast.Committee(critics).scores(contexts, texts)
    torch.testing.assert_close(output.sequences_scores, expected, atol=1e-3, rtol=0)


def test_a_beam_is_drawn_from_the_top_k_in_proportion_to_exp_f_over_temperature():
    model, tokenizer, draws = tiny.model(), tiny.tokenizer(), 3000
    best = model(torch.tensor([tokenizer("Hi").input_ids])).logits[0, -1].log_softmax(-1).topk(5)

    def parity(prompts, completions, completion_ids):
        return [0.25 * (ids[0] % 2) for ids in completion_ids]

    drawn = generate(model, ["Hi"] * draws, critics=parity, num_beams=1, top_k=5, max_new_tokens=1)
    counts = (drawn == best.indices).sum(0).double()
    expected = ((best.values + best.indices % 2).double() / 1.8).softmax(0).detach() * draws
    assert stats.chisquare(counts, expected).pvalue > 0.001


def test_the_models_own_settings_do_not_narrow_the_proposals():
    model, asked = tiny.model(), []
    model.generation_config.update(do_sample=True, top_k=1, top_p=0.1, temperature=0.1)

    def reward(prompts, completions):
        asked.extend(completions)
        return [0] * len(completions)

    generate(model, ["Hi"], critics=reward, top_k=70, max_new_tokens=1)
    assert len(asked) == 70


def test_a_patched_pipeline_takes_critics():
    writer = transformers.pipeline("text-generation", tiny.model(), tokenizer=tiny.tokenizer())
    normfast.patch(writer.model)
    options = {"critics": count_e, "tokenizer": writer.tokenizer, "max_new_tokens": 8}
    steered, plain = (
        writer("Hi", critic_weights={"count_e": x}, **options)[0]["generated_text"] for x in (9, 0)
    )
    assert steered.count("e") > plain.count("e")


def test_a_seeded_row_does_not_depend_on_its_batch(committee):
    model = tiny.model()
    together = generate(model, critics=committee, seeds=[1, 2, 3])
    for row, prompt in enumerate(PROMPTS):
        assert torch.equal(
            generate(model, [prompt], critics=committee, seeds=[row + 1])[0], together[row]
        )
    assert not torch.equal(together, generate(model, critics=committee, seeds=[4, 5, 6]))


def test_a_reward_steers_and_is_asked_in_batches_only_when_due():
    model, tokenizer, lengths = tiny.model(), tiny.tokenizer(), []

    def reward(prompts, completions, completion_ids):
        assert set(prompts) <= set(PROMPTS)
        lengths.append(len(completion_ids[0]))
        lasts = [tokenizer.decode(ids[-1:]) for ids in completion_ids]
        assert lengths[-1] % 3 == 0 or all(re.search("[.!?\ufffd]|<eos>", x) for x in lasts)
        return count_e(prompts, completions)

    critic = normfast.RewardCritic(reward, tokenizer, every=3)
    steered, plain = (
        "".join(
            tokenizer.batch_decode(generate(model, critics=critic, critic_weights={"reward": x}))
        )
        for x in (9, 0)
    )
    assert steered.count("e") > plain.count("e") + 3
    assert {3, 6} <= set(lengths) and len(set(lengths)) == len(lengths)


@pytest.mark.parametrize("architecture", ["gpt2", "t5"])
def test_best_of_chooses_among_the_same_samples(architecture):
    model, tokenizer = tiny.model(architecture), tiny.tokenizer()
    samples = generate(model, do_sample=True, num_return_sequences=8, seeds=[1, 2, 3])
    counts = torch.tensor(count_e([], tokenizer.batch_decode(samples, skip_special_tokens=True)))
    expected = samples.view(3, 8, -1)[range(3), counts.view(3, 8).argmax(1)]
    assert torch.equal(generate(model, critics=count_e, best_of=8, seeds=[1, 2, 3]), expected)


@pytest.mark.parametrize("steered", [False, True])
def test_sentences_ends_each_row(steered):
    tokenizer = tiny.tokenizer()
    script = tokenizer(" Mr. Lee paid $3.50 in all. He didn't. So on").input_ids
    force = lambda ids, scores: scores.where(  # noqa: E731
        torch.arange(tiny.VOCAB) == script[ids.shape[1] - 2], -torch.inf
    )
    options = {"critics": count_e, "num_beams": 2} if steered else {}
    options |= {"sentences": 2, "logits_processor": [force], "max_new_tokens": len(script)}
    new = generate(tiny.model(), ["Hi"], **options)
    assert tokenizer.decode(new[0]) == " Mr. Lee paid $3.50 in all. He didn't."


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"best_of": 4}, "need critics"),
        ({"critics": []}, "critics is empty"),
        ({"critics": count_e, "tokenizer": None}, "pass tokenizer="),
        ({"critics": count_e, "critic_weights": {"style": 1}}, "one of 'count_e'"),
        ({"critics": count_e, "critic_weights": {"count_e": -1}}, "at least 0"),
        ({"critics": count_e, "top_k": 0}, "top_k"),
        ({"critics": count_e, "output_attentions": True}, "needs normfast's loop"),
        ({"critics": count_e, "best_of": 2, "return_dict_in_generate": True}, "leave out"),
        ({"critics": lambda prompts, completions: [torch.nan] * len(prompts)}, "must be finite"),
        ({"sentences": 0}, "sentences"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        generate(tiny.model(), **arguments)
