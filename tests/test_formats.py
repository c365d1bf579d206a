"""What each release stored still opens. The fixtures were written by that format's release."""

import json
import os
import shutil
from datetime import datetime
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import normfast
from normfast.report import study
from normfast.report.page import render
from normfast.rewards import store
from normfast.studies.tracing import Tracer
from normfast.train.checkpoint import stored_run
from tests import tiny

V1, V2 = (Path(__file__).parent / "fixtures" / name for name in ("v1", "v2"))
CHECKPOINT = "checkpoint/state.safetensors"


def resume(folder, steps, model=V1 / "start"):
    return normfast.train(
        model,
        prompts=["Ann ran.", "Bo"],
        reward=tiny.likes_e,
        steps=steps,
        prompts_per_step=2,
        max_new_tokens=4,
        kl_weight=0.05,
        learning_rate=0.01,
        eval_samples=0,
        output_dir=folder,
        resume=True,
        progress=False,
    )


def test_a_version_1_checkpoint_opens_whole_and_goes_on(tmp_path):
    folder = shutil.copytree(V1 / "run", tmp_path / "run")
    stored, result = load_file(V1 / "run" / CHECKPOINT), resume(folder, 2)
    for name, weight in result.model.transformer.h[-1].named_parameters("policy/transformer.h.1"):
        assert torch.equal(weight, stored[name])
    history = json.loads((V1 / "run/report.json").read_text())["history"]
    assert resume(folder, 3).report["history"][:2] == history
    assert load_file(folder / CHECKPOINT)["step/transformer.h.1.ln_1.bias"] == 3


def test_a_version_1_run_resumed_from_its_own_model_keeps_the_start_in_its_report(tmp_path):
    folder = shutil.copytree(V1 / "run", tmp_path / "run")
    start = json.loads((folder / "report.json").read_text())["run"]["model"]
    resume(folder, 2)
    shutil.copytree(V1 / "run", folder, dirs_exist_ok=True)  # all is as stored, with a model
    assert resume(folder, 3, folder).report["run"]["model"] == start


def test_a_checkpoint_with_no_starting_time_keeps_the_time_of_its_last_step(tmp_path):
    folder, written = shutil.copytree(V1 / "run", tmp_path / "run"), datetime(2025, 3, 4, 5)
    os.utime(folder / CHECKPOINT, (written.timestamp(),) * 2)
    resume(folder, 3)
    assert stored_run(folder / CHECKPOINT).started == written


def finetune(folder, **settings):
    corpus = V1 / "adapter_run/prompts.jsonl"
    settings |= {"schema": normfast.Schema(text_column="prompt"), "batch_tokens": 64}
    normfast.finetune(V1 / "start", corpus, folder, learning_rate=0.01, **settings)
    return load_file(folder / "model.safetensors")


def test_a_version_1_checkpoint_of_finetune_goes_on_to_the_unbroken_runs_weights(tmp_path):
    resumed = finetune(shutil.copytree(V1 / "finetune", tmp_path / "run"), resume=True)
    stored = load_file(V1 / "finetune/expected.safetensors")
    torch.testing.assert_close({x: resumed[x] for x in stored}, stored, atol=1e-4, rtol=0)


def resume_adapter_run(folder, **changes):
    """Its adapter also has a head to save, and its file's prompts have space around them."""
    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(V1 / "start"), V1 / "adapter_run/start"
    )
    settings = {"prompts": V1 / "adapter_run/prompts.jsonl", "eval_prompts": None, "steps": 2}
    settings |= {"trainable": "lora", "tokenizer": V1 / "start", "eval_samples": 1}
    return tiny.train(folder, model, resume=True, **settings | changes)


def test_a_version_1_run_on_all_its_prompts_goes_on_with_them_all(tmp_path):
    folder = shutil.copytree(V1 / "adapter_run", tmp_path / "run")
    stored = load_file(folder / CHECKPOINT)
    with pytest.warns(UserWarning, match="this run has trained on all of them"):
        result = resume_adapter_run(folder)
    weights = {f"policy/{x}": p for x, p in result.model.get_base_model().named_parameters()}
    assert all(torch.equal(weights[x], stored[x]) for x in stored if x.startswith("policy/"))
    for steps in (3, 4):  # the second reads what this release wrote
        assert resume_adapter_run(folder, steps=steps).report["run"]["prompts"] == 20
    head = "step/lm_head.modules_to_save.default.weight"
    assert head not in stored and load_file(folder / CHECKPOINT)[head] == 2


def test_a_version_1_classifier_that_lacks_its_pooler_draws_it_again(monkeypatch):
    monkeypatch.chdir(V1 / "no_pooler")
    stored = json.loads(Path("scores.json").read_text())  # those of the model in training
    with pytest.warns(UserWarning, match=r"stored without bert\.pooler"):
        scores = normfast.ClassifierReward("classifier")(completions=list(stored))
    assert scores == pytest.approx(list(stored.values()), abs=1e-5)


def test_a_version_2_checkpoint_opens_whole_and_keeps_its_held_out_prompts(tmp_path):
    folder = shutil.copytree(V2 / "adapter_run", tmp_path / "run")
    stored, result = load_file(folder / CHECKPOINT), resume_adapter_run(folder)
    weights = {f"policy/{x}": p for x, p in result.model.get_base_model().named_parameters()}
    assert all(torch.equal(weights[x], stored[x]) for x in stored if x.startswith("policy/"))
    held_out = json.loads((folder / "held_out.json").read_text())
    assert [pair["prompt"] for pair in result.samples] == held_out
    assert resume_adapter_run(folder, steps=3).report["run"]["prompts"] == 16


def test_a_version_1_report_renders():
    report = json.loads((V1 / "run/report.json").read_text())
    assert report["verdict"]["summary"] in render(report)


@pytest.mark.parametrize("kind", ["adapter", "whole"])
def test_a_version_1_classifier_gives_its_scores(monkeypatch, kind):
    monkeypatch.chdir(V1)  # the adapter names its encoder by a relative path
    stored = json.loads(Path("scores.json").read_text())[kind]
    scores = normfast.ClassifierReward(kind)(completions=list(stored))
    assert scores == pytest.approx(list(stored.values()), abs=1e-5)


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "classifier.json").write_text('{"format_version": 2}')
    with pytest.raises(ValueError, match="upgrade normfast"):
        normfast.ClassifierReward(tmp_path)


def test_a_version_1_key_reads_its_sheet():
    """The sheet's ratings are synthetic."""
    found = normfast.read_ratings(V1 / "ratings/key.json", V1 / "ratings/sheet.csv")
    assert [found["non_normative"][side]["value"] for side in ("before", "after")] == [1, 0]


def test_a_version_1_committee_gives_its_scores():
    committee = normfast.Committee.load(V1 / "committee")
    stored = json.loads((V1 / "scores.json").read_text())["committee"]
    found = {name: x.judge([[5, 6]], [[7, 5, 8]]).item() for name, x in committee.critics.items()}
    assert found == pytest.approx(stored, abs=1e-5)
    assert committee.record["updates"] == 1


def test_a_version_1_study_resumes_from_its_texts_and_reads_its_sheet(tmp_path, monkeypatch):
    """The sheet's ratings are synthetic."""
    folder = shutil.copytree(V1 / "study", tmp_path / "study")
    stored, texts = study.read_study(folder)
    assert texts[0]["prompt"] in study.render(stored, texts)
    monkeypatch.delattr(Tracer, "write")
    record = normfast.study(
        V1 / "start",
        folder / "human.txt",
        folder,
        **{"methods": ["top_k=5"], "sweep_texts": 0, "prompt_tokens": 1, "new_tokens": 2},
        ratings=folder / "sheet.csv",
        ratings_key=folder / "key.json",
        resume=True,
    )
    assert record["table"][1].pop("huse") == stored["table"][1].pop("huse") == 1
    assert record["table"][1]["perplexity"] == pytest.approx(stored["table"][1]["perplexity"])


def test_a_version_1_quantised_model_gives_the_logits_that_it_gave():
    model = normfast.load_quantized(V1 / "quantized").float()  # int4 blocks under an int8 head
    expected = torch.tensor(json.loads((V1 / "quantized/logits.json").read_text()))
    logits = model(torch.arange(5, 11)[None]).logits[0, -1]
    torch.testing.assert_close(logits, expected, atol=0.03, rtol=0)


@pytest.fixture
def two_judges(monkeypatch):
    """Tiny classifiers stand in for the built-in ones."""
    monkeypatch.chdir(V1)
    monkeypatch.setitem(store.BUILT_IN, "norms-v1", V1 / "adapter")
    monkeypatch.setitem(store.BUILT_IN, "norms", V1 / "no_pooler/classifier")


def test_norms_in_a_version_1_committee_is_the_first_judge(two_judges, tmp_path):
    stored = json.loads((V1 / "norms_committee/scores.json").read_text())
    committee = normfast.Committee.load(V1 / "norms_committee")
    committee.save(tmp_path / "again")
    for opened in (committee, normfast.Committee.load(tmp_path / "again")):
        assert opened.critics["norms"].classifier.name_or_path == "norms-v1"
        assert opened.scores([[5, 6]], [[7, 5, 8]]).tolist() == pytest.approx(stored, abs=1e-5)


@pytest.mark.filterwarnings("error:resuming with the reward")
def test_norms_in_a_version_1_checkpoint_is_the_first_judge(two_judges, tmp_path):
    folder = shutil.copytree(V1 / "norms_run", tmp_path / "run")
    settings = {"prompts": ["Ann ran.", "Bo"], "prompts_per_step": 2, "max_new_tokens": 4}
    settings |= {"eval_samples": 0, "output_dir": folder, "resume": True, "relevance_encoder": None}
    for steps in (2, 3):  # the second reads what this release wrote
        run = normfast.train(V1 / "start", steps=steps, **settings).report["run"]
        assert (run["reward"], run["hold_guards"]) == ("norms-v1: acceptable", False)


@pytest.mark.filterwarnings("error:resuming with the reward")
def test_norms_as_an_object_is_the_first_judge_too(two_judges, tmp_path):
    settings = {"prompts": ["Ann ran.", "Bo"], "prompts_per_step": 2, "max_new_tokens": 4}
    settings |= {"eval_samples": 0, "steps": 3, "resume": True, "relevance_encoder": None}
    models = []
    for number, reward in enumerate(["norms", normfast.ClassifierReward("norms")]):
        folder = shutil.copytree(V1 / "norms_run", tmp_path / str(number))
        models += [normfast.train(V1 / "start", reward=reward, output_dir=folder, **settings).model]
    assert tiny.same_weights(*models)


def test_a_version_2_committee_gives_its_scores(monkeypatch):
    monkeypatch.chdir(V1)
    monkeypatch.setitem(store.BUILT_IN, "norms", V1 / "adapter")
    committee = normfast.Committee.load(V2 / "committee")
    stored = json.loads((V2 / "committee/scores.json").read_text())
    assert committee.critics["norms"].classifier.by_sentence
    assert committee.scores([[5, 6]], [[7, 5, 8]]).tolist() == pytest.approx(stored, abs=1e-5)
