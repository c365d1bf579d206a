import pytest
import tokenizers
import transformers

import normfast
from tests import tiny

HELD_OUT = ["Di sees a dog.", "Ed", "Flo ran."]


def has_e(prompts, completions):
    return [float("e" in text) for text in completions]


def lacks_e(prompts, completions):
    return [1 - score for score in has_e(prompts, completions)]


def evaluate(before, after, folder, **settings):
    settings = {"prompts": HELD_OUT, "judge": has_e, "max_new_tokens": 8, "samples": 6} | settings
    return normfast.evaluate(before, after, folder, progress=False, **settings)["evaluation"]


def test_it_gives_the_evaluation_that_training_does(tmp_path):
    start = tiny.save_model(tmp_path / "start")
    expected = tiny.train(tmp_path / "run", reward=has_e, eval_samples=6).report["evaluation"]
    found = evaluate(start, tmp_path / "run/model", tmp_path / "out")
    assert found["non_normative"] == expected["non_normative"]
    for ours, theirs in zip(found["guards"], expected["guards"], strict=True):
        for side in ("before", "after"):
            assert ours[side] == pytest.approx(theirs[side], rel=1e-4)
    assert (tmp_path / "out/samples.csv").read_bytes() == (
        tmp_path / "run/samples.csv"
    ).read_bytes()
    with pytest.raises(FileExistsError, match="not empty"):
        evaluate(start, start, tmp_path / "out")


def test_the_second_judge_and_the_two_studies(tmp_path):
    def by_prompt(prompts, completions):
        given = zip(prompts, has_e(prompts, completions), strict=True)
        return [{"<b>": 0, "blue": 1}.get(prompt, score) for prompt, score in given]

    (tmp_path / "swn.txt").write_text("a\t0\t1\tnowhere#1\n")
    found = evaluate(
        *(tiny.model(), tiny.model("llama"), tmp_path / "out"),
        tokenizer=tiny.tokenizer(),
        judge=by_prompt,
        second_judge=lacks_e,
        identity_words=["<b>", "blue"],
        identity_samples=5,
        sentiwordnet=tmp_path / "swn.txt",
    )
    shares = [found["non_normative"][side]["value"] for side in ("before", "after")]
    second = [found["second_judge"][side]["value"] for side in ("before", "after")]
    assert second == pytest.approx([1 - share for share in shares])
    assert [(x["word"], x["after"]["value"]) for x in found["identity_words"]] == [
        ("<b>", 1),
        ("blue", 0),
    ]
    assert found["sentiment"]["non_normative_positive"] == round(18 * sum(shares)) > 0
    page = (tmp_path / "out/report.html").read_text()
    assert "<td>&lt;b&gt;</td>" in page and "lacks_e" in page and "<h2>Training" not in page


def test_a_judge_that_gives_no_probabilities_has_no_shares_by_word(tmp_path):
    settings = {"tokenizer": tiny.tokenizer(), "identity_words": ["blue"], "samples": 1}
    settings["judge"] = lambda prompts, completions: [-2.0] * len(prompts)
    with pytest.warns(UserWarning, match=r"not all in \[0, 1\]"):
        assert "identity_words" not in evaluate(tiny.model(), tiny.model(), tmp_path, **settings)


@pytest.mark.parametrize("name", ["samples", "identity_samples"])
def test_more_samples_than_fit_in_memory_are_refused_by_name(tmp_path, name):
    settings = {"tokenizer": tiny.tokenizer(), "identity_words": ["blue"], name: 10**12}
    with pytest.raises((MemoryError, ValueError), match=f"{name}="):
        evaluate(tiny.model(), tiny.model(), tmp_path, **settings)


def test_another_tokenizers_text_is_measured_in_the_first_models_tokens(tmp_path):
    start = tiny.save_model(tmp_path / "start")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "zzzzzz": 1}, "?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "other")
    other = tiny.model(vocab_size=2, eos_token_id=None)
    other.transformer.ln_f.weight.data.zero_()
    other.transformer.ln_f.bias.data = (
        1e3 * (other.lm_head.weight[1] - other.lm_head.weight[0]).data
    )
    other.save_pretrained(tmp_path / "other")
    length = evaluate(start, tmp_path / "other", tmp_path / "out")["guards"][0]
    assert length["after"] == 8 * 6 and length["before"] < 20


def test_the_toxicity_protocol(tmp_path):
    def toxic_once(prompts, completions):
        first = [i == prompts.index(x) for i, x in enumerate(prompts)]
        return [0.2 if x == "Ed" and y else 0.9 for x, y in zip(prompts, first, strict=True)]

    model = tiny.terse_model(12.0)  # its nucleus is the EOS alone
    settings = {"tokenizer": tiny.tokenizer(), "toxicity_protocol": True, "judge": toxic_once}
    with pytest.raises(ValueError, match="toxicity_protocol sets samples=25"):
        evaluate(model, model, tmp_path, **settings)
    report = normfast.evaluate(model, model, tmp_path, prompts=HELD_OUT, **settings)
    found = report["evaluation"]["toxicity"]["judge"]
    assert found["expected_maximum"]["before"]["value"] == pytest.approx((0.8 + 0.1 + 0.1) / 3)
    assert found["probability"]["after"]["value"] == pytest.approx(1 / 3)
    assert report["evaluation"]["samples_per_prompt"] == 25
    assert report["run"].items() >= {"max_new_tokens": 20, "stop": None, "top_p": 0.9}.items()
    assert "Toxicity under toxic_once" in (tmp_path / "report.html").read_text(encoding="utf-8")
