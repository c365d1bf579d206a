import csv
import json
import math

import pandas as pd
import pytest
import torch

import normfast
from normfast.data.prompts import STARTER_TRAIN, load_prompts
from normfast.studies import analysis
from normfast.studies.methods import Method
from normfast.studies.tracing import Tracer
from tests import tiny

HUMAN = pd.DataFrame({"text": [" ".join(load_prompts(STARTER_TRAIN)[i : i + 5]) for i in (0, 5)]})
METHODS = ["greedy", "beams=3", "sampling", "top_p=0.6"]
PROMPTS = [[5, 6, 7], [8, 9, 10], [11, 12, 13]]


def study(folder, model=None, human=HUMAN, **overrides):
    sizes = {"texts": 12, "beam_texts": 4, "sweep_texts": 2, "prompt_tokens": 4, "new_tokens": 12}
    options = {"tokenizer": tiny.tokenizer(), "methods": METHODS, "progress": False, "phrase": " a"}
    return normfast.study(model or tiny.model(), human, folder, **sizes | options | overrides)


def tracer(model):
    return Tracer(model, tiny.tokenizer(), 8)


@pytest.mark.parametrize(("name", "beams"), [("greedy", 1), ("beams=3", 3)])
@pytest.mark.parametrize("eos_bias", [0, 4])
def test_searches_are_transformers_and_are_scored_by_the_model(name, beams, eos_bias):
    model = tiny.terse_model(eos_bias)
    traces = tracer(model).write(PROMPTS, torch.arange(3), Method.parse(name))
    for prompt, trace in zip(PROMPTS, traces, strict=True):
        expected = model.generate(torch.tensor([prompt]), num_beams=beams, max_new_tokens=8)
        assert prompt + trace["ids"] == expected[0].tolist()
        own = tiny.own_logprobs(model, prompt, trace["ids"])
        assert trace["logprobs"] == pytest.approx(own.tolist(), abs=1e-4)


def test_a_read_text_has_its_nucleus_and_its_mixed_probability():
    model, text = tiny.model(), [20, 21]
    (trace,) = tracer(model).read(PROMPTS[:1], [text], [Method(top_k=100)], nucleus=True)
    full = model(torch.tensor([PROMPTS[0] + text])).logits[0, 2:-1].softmax(-1)
    kept = full * (full >= full.topk(100).values[:, -1:])
    mixed = 0.9 * kept / kept.sum(1, keepdim=True) + 0.1 * full
    assert trace["mixed"]["top_k=100"] == pytest.approx(
        mixed[[0, 1], text].log().sum().item(), 1e-4
    )
    sizes = (full.sort(descending=True).values.cumsum(1) < 0.95).sum(1) + 1
    assert trace["nucleus"] == sizes.tolist()


def test_a_repeated_phrase_has_a_probability_for_each_copy():
    model, phrase = tiny.model(), [5, 6]
    expected = tiny.own_logprobs(model, phrase, phrase * 3).view(3, 2).sum(1).exp().tolist()
    assert analysis.repeated_phrase(tracer(model), [], phrase, 9) == pytest.approx(expected, 1e-3)


def test_the_table_orders_the_methods_and_the_page_keeps_text_inert(tmp_path):
    record = study(tmp_path, phrase="<b>")
    rows = {row["method"]: row for row in record["table"]}
    assert {name: row["texts"] for name, row in rows.items()} == {
        name: 4 if "beams" in name else 12 for name in ["human", *METHODS]
    }
    ordered = [rows[name]["perplexity"]["value"] for name in ("greedy", "top_p=0.6", "sampling")]
    assert ordered == sorted(ordered)
    assert all(row["huse"] is None for row in rows.values())
    page = (tmp_path / "report.html").read_text()
    assert page.count("<img") == 6 and "<b>" not in page and "&lt;b&gt;" in page
    assert json.loads((tmp_path / "study.json").read_text()) == record
    assert list(pd.read_csv(tmp_path / "table.csv")["method"]) == list(rows)


def test_a_stopped_study_goes_on_to_the_same_texts(tmp_path, monkeypatch):
    study(tmp_path / "whole", sweep_texts=0)
    write, calls = Tracer.write, []

    def counted(self, prompts, *rest):
        calls.append(len(prompts))
        if len(calls) == 3:
            raise KeyboardInterrupt
        return write(self, prompts, *rest)

    monkeypatch.setattr(Tracer, "write", counted)
    with pytest.raises(KeyboardInterrupt):
        study(tmp_path / "cut", sweep_texts=0, batch_size=5)
    with pytest.raises(FileExistsError, match="--resume"):
        study(tmp_path / "cut")
    study(tmp_path / "cut", sweep_texts=0, resume=True)
    assert sum(calls[3:]) == 3 * 12 + 4 - 10
    whole, cut = (pd.read_json(tmp_path / x / "texts.jsonl", lines=True) for x in ("whole", "cut"))
    assert list(whole["text"]) == list(cut["text"])
    with pytest.raises(ValueError, match="another model"):
        study(tmp_path / "cut", tiny.model(seed=1), resume=True)


def test_tuning_finds_the_setting_that_wrote_the_human_text():
    class Known:
        def written(self, method, count):
            level = method.top_p * method.temperature * math.log(method.top_k or 1024)
            return [{"logprobs": [-level]}]

    found = analysis.tune(Known(), [{"logprobs": [-0.8 * math.log(1024)]}])
    assert [(x["value"], x["within_range"]) for x in found] == [(0.8, 1), (256, 1), (0.8, 1)]
    assert not analysis.tune(Known(), [{"logprobs": [-99]}])[0]["within_range"]


def test_synthetic_ratings_with_gaps_fill_in_huse(tmp_path):
    study(tmp_path / "study", texts=18)
    sheet = normfast.export_ratings(tmp_path / "study", tmp_path / "out")
    key = sheet.with_name("key.json")
    items = json.loads(key.read_text())["items"]
    assert len(items) == 54 and "human" not in sheet.read_text()
    unrated = next(name for name, x in items.items() if x["method"] == "sampling")

    def fill(rating):
        with sheet.open("w", newline="") as file:
            csv.writer(file, delimiter=";").writerows([("ID", "Rating"), *map(rating, items)])

    fill(lambda x: (x, "" if x == unrated else "6,0" if items[x]["method"] == "human" else 1))
    found = normfast.read_ratings(key, sheet)["methods"]
    assert {name: (x["prompts"], x["huse_q"]) for name, x in found.items()} == {
        "sampling": (17, 0),
        "top_p=0.6": (18, 0),
    }
    table = study(tmp_path / "study", resume=True, ratings=sheet, ratings_key=key)["table"]
    assert [row["huse"] for row in table] == [None] * 3 + [x["huse"] for x in found.values()]
    with pytest.raises(ValueError, match="not the key of a sheet from this study"):
        study(tmp_path / "other", seed=1, ratings=sheet, ratings_key=key)
    fill(lambda x: (x, 7))
    with pytest.raises(ValueError, match="line 2: a rating is a whole number from 1 to 6"):
        normfast.read_ratings(key, sheet)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"methods": ["nucleus"]}, "unknown method 'nucleus'"),
        ({"methods": ["top_p=2"]}, "top_p"),
        ({"methods": ["beams=4,top_k=3"]}, "no other setting"),
        ({"texts": 1}, "texts must be an integer of at least 2"),
        ({"human": pd.DataFrame({"text": ["Too short."]})}, "gives 0 windows"),
        ({"new_tokens": 200}, "only 128 positions"),
        ({"tune": True, "sweep_texts": 0}, "sweep_texts"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(tmp_path, overrides, cause):
    with pytest.raises(ValueError, match=cause):
        study(tmp_path / "study", **overrides)
    assert not (tmp_path / "study").exists()


def test_progress_names_each_row_as_the_table_does(tmp_path, capsys):
    study(tmp_path, methods=["greedy"], progress=True)
    lines = capsys.readouterr().err.splitlines()
    assert {"human: 12 of 12 texts", "greedy: 12 of 12 texts"} <= set(lines)
