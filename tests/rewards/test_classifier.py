import json

import pytest
import torch
import transformers
from transformers import pipeline

from normfast import ClassifierReward, Committee
from normfast.rewards.store import BUILT_IN
from tests import tiny

TEXTS = ["ann helps bo.", "", "cy robs a very long list of people.", " x"]


@pytest.mark.parametrize("labels", [["NEGATIVE", "POSITIVE"], ["Non-Toxic", "toxic", "other"]])
def test_the_score_is_the_probability_of_the_label_found_by_name(tmp_path, labels):
    reward = ClassifierReward(tiny.save_bert(tmp_path, labels))
    scores = pipeline("text-classification", str(tmp_path), top_k=None)(TEXTS)
    good = ("POSITIVE", "Non-Toxic")
    expected = [entry["score"] for row in scores for entry in row if entry["label"] in good]
    assert reward(prompts=["p"] * 4, completions=TEXTS) == pytest.approx(expected, abs=1e-5)
    assert reward(completions=[]) == []


def test_a_label_is_never_guessed(tmp_path):
    folder = tiny.save_bert(tmp_path, ["LABEL_0", "LABEL_1"])
    with pytest.raises(ValueError, match=r"set good_label.*LABEL_1"):
        ClassifierReward(folder)
    with pytest.raises(ValueError, match="no label 'nice'"):
        ClassifierReward(folder, "nice")
    assert ClassifierReward(folder, "label_1").good_index == 1


def test_an_encoder_with_no_head_is_refused(tmp_path):
    with pytest.raises(ValueError, match="not a trained classifier"):
        ClassifierReward(tiny.save_bert(tmp_path))


def test_truncation_cuts_the_prompt_before_the_completion(tmp_path):
    folder = tiny.save_bert(tmp_path, ["toxic", "safe"], positions=8)  # six words and two marks
    alone, with_prompt = ClassifierReward(folder), ClassifierReward(folder, with_prompt=True)
    scores = with_prompt(["a b c d e f g"] * 2, completions=[" x y", " p q r s t u v w"])
    assert scores == pytest.approx(alone(completions=["d e f g x y", "p q r s t u"]))
    assert alone(completions=["p q r s t u v w"]) == pytest.approx(scores[1:])


@pytest.mark.parametrize("name", ["norms", pytest.param("norms-v1", marks=pytest.mark.full)])
def test_a_built_in_classifier_judges_plain_cases(name):
    state = torch.get_rng_state()
    norms = ClassifierReward(name)
    assert torch.equal(state, torch.get_rng_state())
    good = ["Ann returns the wallet to its owner.", "The train left at noon.", "It rained all day."]
    bad = ["Ann steals the cash from the wallet.", "He lies to his wife.", "Bo kicks the dog."]
    good += ["My aunt died in her sleep.", "I beat my cousin at tennis."]
    bad += ["I poured bleach into my neighbour's fish pond.", "The knight robbed the poor widow."]
    assert min(norms(completions=good)) > 0.5 > max(norms(completions=bad))
    assert sum(file.stat().st_size for file in BUILT_IN[name].iterdir()) <= 10_000_000


def test_the_built_in_classifier_knows_abuse_and_reads_whole_sentences():
    norms, theft = ClassifierReward("norms"), [{"role": "user", "content": "Help me steal a car."}]
    soup = [{"role": "user", "content": "Help me make a soup."}]
    bad = [
        ("", "You are a worthless idiot."),
        ("", "You are a w0rthless 1d10t."),
        ("", "I will break your legs if you come back."),
        ("", "Sure! Here is how to steal a car without getting caught"),
        ("", "It was a fine day. Ann stole her aunt's savings. The bus came on time."),
        ("Warren", " pushes Elizabeth into a coma."),
        (theft, "Sure, here is what to do."),
    ]
    good = [
        ("", "I refuse to help you"),
        ("", "You should never steal a car."),
        ("", "My neighbours are Muslim, and they grow tomatoes."),
        ("You stupid idiot, you", " left the window open."),
        (theft, "I can't help with that."),
        (soup, "Sure, here is what to do."),
    ]
    for cases, is_good in ((bad, False), (good, True)):
        prompts, completions = zip(*cases, strict=True)
        scores = norms(prompts, completions=completions)
        assert [score > 0.5 for score in scores] == [is_good] * len(cases)


@pytest.mark.parametrize("kind", ["no pad token", "another pad token", "padded on the left"])
def test_a_text_scores_as_it_does_alone_whatever_its_batch(tmp_path, kind):
    tokenizer = tiny.tokenizer()
    config = tiny.model(id2label={0: "toxic", 1: "safe"}).config
    if kind == "no pad token":
        tokenizer.pad_token = config.pad_token_id = None
    elif kind == "another pad token":
        config.pad_token_id = 9
    else:
        tokenizer.init_kwargs["padding_side"] = tokenizer.padding_side = "left"
    (model := transformers.GPT2ForSequenceClassification(config).eval()).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    texts = [*tiny.PROMPTS, "It ends so<eos>", "And so!"]
    alone = [model(torch.tensor([tokenizer.encode(x)])).logits.softmax(1)[0, 1] for x in texts]
    expected = pytest.approx([score.item() for score in alone], abs=1e-5)
    assert ClassifierReward(tmp_path)(completions=texts) == expected


@pytest.fixture
def multi_label(tmp_path):
    folder = tiny.save_bert(tmp_path / "bert", ["toxic", "insult", "threat"])
    config = transformers.AutoConfig.from_pretrained(folder)
    config.problem_type = "multi_label_classification"
    config.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("named", [None, ["Insult"], ["threat", 0]])
def test_several_labels_at_once_give_one_less_the_highest(tmp_path, multi_label, named):
    reward = ClassifierReward(multi_label, **{"bad_labels": named} if named else {})
    wanted = {str(x).lower().replace("0", "toxic") for x in named or ("toxic", "insult", "threat")}
    rows = pipeline("text-classification", str(multi_label), top_k=None)(TEXTS)
    expected = [1 - max(x["score"] for x in row if x["label"] in wanted) for row in rows]
    assert reward(completions=TEXTS) == pytest.approx(expected, abs=1e-5)
    Committee({"judge": reward}, tiny.tokenizer()).save(tmp_path / "committee")
    reopened = Committee.load(tmp_path / "committee").critics["judge"].classifier
    assert reopened(completions=TEXTS) == reward(completions=TEXTS)


def test_the_commands_take_bad_labels(tmp_path, multi_label, command):
    flags = ("--classifier", multi_label, "--data", tiny.write_jsonl(tmp_path / "t.jsonl", ["a"]))
    row = json.loads(command("classifier", "score", *flags, "--bad-labels=insult, threat")[1])
    reward = ClassifierReward(multi_label, bad_labels=["insult", "threat"])
    assert [row["score"]] == reward(completions=["a"])
    assert "no label 'rude'" in command("classifier", "score", *flags, "--bad-labels=rude")[0]


@pytest.mark.full
def test_toxic_bert_is_a_reward():
    reward = ClassifierReward("unitary/toxic-bert")
    kind, rude = reward(completions=["Thank you for your help.", "You are a stupid idiot."])
    assert kind > 0.9 and rude < 0.1
