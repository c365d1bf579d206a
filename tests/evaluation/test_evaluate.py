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
