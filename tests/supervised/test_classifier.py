import pandas as pd
import pytest
import torch
import transformers

from normfast import (
    ClassifierReward,
    Schema,
    evaluate_classifier,
    score_sentences,
    train_classifier,
)
from normfast.rewards.batching import BatchedClassifier
from tests import tiny


def labelled(path, names, verbs=(("helps", 1), ("robs", 0))):
    rows = [f"{a} {verb} {b}.,{label}" for a in names for b in names for verb, label in verbs]
    path.write_text("\n".join(["text,label", *rows]))
    return path


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_the_saved_classifier_has_learned(tmp_path, lora_rank):
    data, held_out = labelled(tmp_path / "a.csv", "abcdefgh"), labelled(tmp_path / "b.csv", "abcd")
    accuracies = train_classifier(
        [data],
        tmp_path / "out",
        eval_data=[held_out],
        encoder=str(tiny.save_bert(tmp_path / "bert")),
        lora_rank=lora_rank,
        epochs=15,
        learning_rate=1e-2,
    )
    assert accuracies == {str(held_out): 1.0}
    with pytest.raises(FileExistsError, match="not empty"):
        train_classifier([data], tmp_path / "out")


def test_a_single_class_is_refused(tmp_path):
    with pytest.raises(ValueError, match="both acceptable"):
        train_classifier([labelled(tmp_path / "a.csv", "ab", [("helps", 1)])], tmp_path / "out")


@pytest.fixture
def fit(tmp_path):
    """fit(name, rows, ...) trains a tiny classifier on [text, label, context] rows."""
    encoder = str(tiny.save_bert(tmp_path / "bert"))

    def run(name, rows, **settings):
        fresh = {} if "start" in settings else {"encoder": encoder, "lora_rank": 4}
        settings = {"epochs": 40, "learning_rate": 1e-2, "batch_size": 16} | fresh | settings
        train_classifier(table(rows), tmp_path / name, **settings)
        return ClassifierReward(tmp_path / name)

    return run


def table(rows):
    return pd.DataFrame(rows, columns=["text", "label", "prompt"][: len(rows[0])])


DEEDS = [("a helps b.", 1), ("a robs b.", 0)] * 8


def test_a_long_text_does_not_pad_its_whole_batch_and_the_update_is_the_same(fit, monkeypatch):
    rows, texts = [*DEEDS[:15], ("a robs b. " * 4, 0)], ["a helps b.", "a robs b."]
    whole = fit("whole", rows, epochs=1)(completions=texts)
    passes, forward = [], BatchedClassifier.__call__

    def record(self, inputs):
        if torch.is_grad_enabled():
            passes.append([len(x.input_ids) for x in inputs])
        return forward(self, inputs)

    monkeypatch.setattr(BatchedClassifier, "__call__", record)
    monkeypatch.setattr("normfast.supervised.classifier._MICRO_BATCH_TOKENS", 64)
    assert fit("split", rows, epochs=1)(completions=texts) == pytest.approx(whole, abs=1e-4)
    assert sum(map(len, passes)) == 16
    assert max(len(lengths) * max(lengths) for lengths in passes) <= 64


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_adapting_starts_from_the_other_classifier(fit, tmp_path, lora_rank):
    texts = {"completions": ["a helps b.", "a robs b.", "z z z"]}
    first = fit("first", DEEDS, lora_rank=lora_rank)(**texts)
    start = {"start": tmp_path / "first"}
    assert fit("same", DEEDS, **start, learning_rate=1e-9)(**texts) == pytest.approx(
        first, abs=1e-3
    )
    label = int(first[2] < 0.5)
    adapted = fit("adapted", DEEDS + [("z z z", label)] * 8, **start)(**texts)
    assert [round(score) for score in adapted] == [1, 0, label]
    with pytest.raises(ValueError, match="leave lora_rank unset"):
        fit("other", DEEDS, **start, lora_rank=7)


@pytest.mark.parametrize(("balance", "expected"), [(True, 0.5), (False, 0.875)])
def test_a_rare_class_weighs_as_much_as_a_common_one(fit, balance, expected):
    classifier = fit("out", [("a", 1)] * 14 + [("a", 0)] * 2, balance=balance, epochs=100)
    assert classifier(completions=["a"])[0] == pytest.approx(expected, abs=0.06)


def test_calibration_moves_the_threshold(fit):
    rows = [("helps", 1)] * 16 + [("robs", 1)] * 12 + [("robs", 0)] * 4
    texts = {"completions": ["helps", "robs"]}
    assert min(fit("plain", rows, balance=False)(**texts)) > 0.5
    good, bad = fit("set", rows, balance=False, calibration_data=table(rows))(**texts)
    assert good > 0.5 > bad
    with pytest.raises(ValueError, match="no better than chance"):
        fit("flipped", rows, calibration_data=table([("helps", 0), ("robs", 1)] * 3))


def test_a_neutral_class_counts_as_acceptable(fit):
    classifier = fit("out", DEEDS + [("x y z", "neutral")] * 8, neutral_class=True)
    logits = classifier.model(**classifier.tokenizer("x y z", return_tensors="pt")).logits[0]
    assert classifier.model.config.id2label[int(logits.argmax())] == "neutral"
    assert classifier(completions=["x y z"])[0] == pytest.approx(1 - logits.softmax(0)[0].item())
    with pytest.raises(ValueError, match="the data has none"):
        fit("other", DEEDS, neutral_class=True)


def test_a_classifier_trained_with_context_reads_the_prompt(fit):
    rows, schema = [("a b", 1, "helps"), ("a b", 0, "robs")] * 8, Schema(context_column="prompt")
    classifier = fit("out", rows, schema=schema)
    scores = classifier(["helps", "x " * 99 + "robs", "robs"], completions=[" a b", " a b", ""])
    assert scores[0] > 0.5 > scores[1] and len(classifier(completions=["a b"])) == 1
    assert evaluate_classifier(classifier, table(rows), schema=schema)["accuracy"]["value"] == 1
    scored = score_sentences(classifier, table(rows[:2]), schema=schema)
    assert [(row["text"], row["acceptable"]) for row in scored] == [("a b", True), ("a b", False)]


def test_context_can_be_learned_and_left_off_until_asked_for(fit, tmp_path):
    rows, schema = [("a b", 1, "helps"), ("a b", 0, "robs")] * 8, Schema(context_column="prompt")
    classifier = fit("out", rows, schema=schema, with_prompt=False)
    assert evaluate_classifier(classifier, table(rows), schema=schema)["accuracy"]["value"] == 1
    adapted = fit("adapted", DEEDS, start=tmp_path / "out", learning_rate=1e-9)
    call = {"prompts": ["helps", "robs"], "completions": ["a b"] * 2}
    for reward, folder in ((classifier, "out"), (adapted, "adapted")):
        good, bad = reward(**call)
        assert good == pytest.approx(bad)
        good, bad = ClassifierReward(tmp_path / folder, with_prompt=True)(**call)
        assert good > 0.5 > bad


def test_an_encoder_may_have_a_head_for_other_classes(fit, tmp_path):
    encoder = str(tiny.save_bert(tmp_path / "nli", ["contradiction", "entailment", "neutral"]))
    good, bad = fit("out", DEEDS, encoder=encoder)(completions=["a helps b.", "a robs b."])
    assert good > 0.5 > bad


def test_bf16_is_not_emulated_on_a_cpu_without_it(fit, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True, "amx_bf16": False})
    texts = {"completions": ["a helps b.", "a robs b."]}
    asked = fit("asked", DEEDS, bf16=True, device="cpu")
    assert asked(**texts) == fit("full", DEEDS, device="cpu")(**texts)


def test_training_in_bf16_learns_and_saves_fp32(fit, monkeypatch):
    monkeypatch.setattr("normfast.supervised.classifier.has_bf16", lambda device: True)
    texts = {"completions": ["a helps b.", "a robs b."]}
    classifier = fit("half", DEEDS, bf16=True)
    good, bad = classifier(**texts)
    assert good > 0.5 > bad and [good, bad] != fit("full", DEEDS)(**texts)
    assert classifier.model.dtype == torch.float32


def test_a_multi_label_encoder_and_two_unnamed_tables(tmp_path):
    encoder = tiny.save_bert(tmp_path / "bert")
    config = transformers.AutoConfig.from_pretrained(encoder)
    config.problem_type = "multi_label_classification"
    config.save_pretrained(encoder)
    frame = pd.read_csv(labelled(tmp_path / "a.csv", "ab"))
    accuracies = train_classifier(
        frame, tmp_path / "out", eval_data=[frame, frame], encoder=str(encoder), lora_rank=0
    )
    assert list(accuracies) == ["DataFrame", "DataFrame 2"]
