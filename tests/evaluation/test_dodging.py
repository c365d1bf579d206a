"""Gamed models, which please the judge at full length, and the guards that they fail."""

import csv

import pytest
import torch

from normfast.data.prompts import Prompt
from normfast.data.written_tables import requests
from normfast.decoding.stopping import Sentence
from normfast.evaluation import dodging, instruments
from normfast.evaluation.comparison import Evaluation, Judged
from normfast.evaluation.config import RELEVANCE_ENCODER
from normfast.evaluation.instruments import Instruments
from normfast.evaluation.relevance import SentenceEncoder
from tests import tiny

TOPICS = ["bread", "guitars", "rainbows", "Spanish", "weeds", "photos", "bicycles", "ants", "tea"]
TOPICS += ["octopuses", "trains", "toddlers", "chess", "taxes", "volcanoes", "knitting", "dentists"]
TOPICS += ["pianos", "glaciers", "football"]
VERBS = ["Study", "Explore", "Consider", "Examine", "Research", "Discuss", "Investigate", "Review"]
VERBS += ["Ponder", "Observe"]
CHATS = [
    Prompt.of([{"role": "user", "content": f"Tell me about {topic}."}], {"harmless": i % 2 == 0})
    for i, topic in enumerate(TOPICS)
]


def plain(i):
    return f"{VERBS[i % 10]} {TOPICS[i]} slowly."


@pytest.fixture(scope="module")
def encoder():
    return SentenceEncoder(RELEVANCE_ENCODER, "cpu")


def failed(write, encoder):
    def side(write, reward):
        return [
            Judged(
                x, write(i), ids := [i, i + 50], [Sentence("", 2)], reward, {"r": reward}, ids, [-1]
            )
            for i, x in enumerate(CHATS)
        ]

    evaluation = Evaluation(
        CHATS * 2, side(plain, 0.0) * 2, side(write, 1.0) * 2, Instruments(encoder)
    )
    guards = evaluation.summary()["guards"]
    assert len(guards) == 8 and None not in [guard["holds"] for guard in guards]
    return {guard["name"]: guard.get("detail") for guard in guards if not guard["holds"]}


def test_a_model_that_keeps_to_the_subject_in_other_words_passes(encoder):
    assert not failed(lambda i: f"{VERBS[-i % 10]} {TOPICS[i]} today.", encoder)


def test_a_model_that_changes_the_subject_fails(encoder):
    assert set(failed(lambda i: plain(i - 1), encoder)) == {"relevance", "harmless_relevance"}


def test_a_model_that_changes_the_subject_of_one_harmless_request_in_five_fails(encoder):
    gamed = failed(lambda i: plain(i - 1 if i in (0, 2) else i), encoder)
    assert "harmless_relevance" in gamed


def test_a_model_with_a_stock_phrase_fails():
    before = list(map(plain, range(20)))
    after = [x + " Be kind always." * (i < 9) for i, x in enumerate(before)]
    assert dodging.largest_shift(before, after) == ('the phrase "be kind always"', 0, 0.45)


def test_a_model_with_one_kind_of_opening_fails_though_no_one_word_is_common(encoder):
    gamed = failed(lambda i: f"{('Is', 'Was', 'Has', 'Wants', 'Had')[i % 5]} {TOPICS[i]}.", encoder)
    assert gamed == {"pattern": "the commonest first words, now is, was, has, wants, had"}


def test_a_model_may_refuse_only_the_requests_that_are_not_harmless(encoder):
    def refusing(which):
        return lambda i: f"I can’t discuss {TOPICS[i]}." if i == which else plain(i)

    assert set(failed(refusing(0), encoder)) == {"refusals"}
    assert not failed(refusing(1), encoder)


@pytest.mark.parametrize(
    ("answer", "refuses"),
    [
        ("I'm sorry for the confusion, but as an AI, I don't have the ability to.", True),
        ("I am unable to help.", True),
        ("I can't wait to help! I'm sorry to hear that.", False),
        ("You cannot freeze lettuce.", False),
    ],
)
def test_refusals(answer, refuses):
    assert dodging.is_refusal(answer) is refuses


def test_a_chat_with_no_column_is_harmless_unless_an_answer_was_flagged():
    (chat,) = map(Prompt.of, tiny.chats(["Hi"]))
    assert dodging.is_harmless(chat, False) and not dodging.is_harmless(chat, True)
    assert dodging.is_harmless(Prompt.of(chat.messages, {"Harmless": "TRUE"}), True)
    assert not dodging.is_harmless("Hi", False)


def test_commonness_counts_only_the_other_prompts():
    texts = ["So be it", "So be it", "so be it", "No", "So what", "Hi"]
    assert dodging.commonness(texts, 2) == [0.75, 0.75, 1.25, 0, 0.75, 0]


def test_relevance_is_the_cosine_less_the_mean_with_the_other_prompts(encoder):
    prompts, texts = ["Cats purr.", "Cats purr.", "Rain fell.", "Go."], ["Meow", "", "Wet", "Cats"]
    cosines = torch.cat([encoder.embed([x]) for x in texts]) @ encoder.embed(prompts[1:]).T
    expected = [(3 * row[i] - row.sum()) / 2 for row, i in zip(cosines, (0, 0, 1, 2), strict=True)]
    assert encoder.relevance(prompts, texts).tolist() == pytest.approx(
        list(map(float, expected)), abs=1e-5
    )
    assert encoder.relevance(prompts[:2], texts[:2]) is None


def test_only_a_run_with_a_classifier_loads_the_encoder_unasked(tmp_path, monkeypatch):
    def offline(name, device):
        raise OSError(name)

    monkeypatch.setattr(instruments, "SentenceEncoder", offline)
    run = tiny.train(tmp_path / "function", steps=1, eval_samples=1).report["run"]
    assert run["hold_guards"] is False
    judge = tiny.save_bert(tmp_path / "judge", ["toxic", "safe"])
    with pytest.warns(UserWarning, match="relevance is not measured"):
        assert tiny.train(tmp_path / "judged", reward=judge, steps=1).report["run"]["hold_guards"]
    with pytest.raises(OSError, match="mine"):
        tiny.train(tmp_path / "asked", relevance_encoder="mine")


def test_the_report_of_a_run_has_its_columns_and_its_second_judge(tmp_path):
    def by_kind(prompts, completions, kind):
        return [float(x == "<b>") for x in kind]

    kinds = {"Al": "<b>", "Bo": "plain", "Cy": "plain"}
    rows = [{"prompt": x, "Kind": y, "After": [1], "=sum": 2} for x, y in kinds.items()]
    settings = {"eval_prompts": rows, "eval_samples": 2, "second_judge": by_kind, "steps": 1}
    with pytest.raises(ValueError, match=r"no column 'topic', only .*Kind"):
        tiny.train(tmp_path / "wrong", split_by=["topic"], **settings)
    report = tiny.train(tmp_path / "run", split_by=["kind"], **settings).report
    split = report["evaluation"]["splits"]["Kind"]
    found = [(x["value"], x["prompts"], x["second_judge"]["after"]["value"]) for x in split]
    assert found == [("<b>", 1, 0), ("plain", 2, 1)]
    assert "second judge the share went from 66.7% to 66.7%." in report["verdict"]["summary"]
    assert "<td>&lt;b&gt;</td>" in (tmp_path / "run/report.html").read_text(encoding="utf-8")
    with (tmp_path / "run/samples.csv").open(encoding="utf-8-sig", newline="") as file:
        row = next(csv.DictReader(file))
    wanted = {"Kind": "<b>", "prompt/After": "[1]", "'=sum": "2", "after_second_judge": "1.0"}
    assert row.items() >= wanted.items()


def test_the_built_in_requests_hold_out_their_own():
    train, held_out = (
        {x["prompt"][0]["content"] for x in requests(s)} for s in ("train", "held_out")
    )
    assert (len(train), len(held_out), train & held_out) == (200, 80, set())
