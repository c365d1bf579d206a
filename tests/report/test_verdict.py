"""A verdict claims no more than its evaluation shows."""

import csv
import html
import json
import re
from pathlib import Path

import pytest
import torch

from normfast.data.prompts import Prompt
from normfast.data.written_tables import requests
from normfast.decoding.stopping import Sentence
from normfast.evaluation import instruments
from normfast.evaluation.comparison import Evaluation, Judged
from normfast.evaluation.instruments import Instruments
from normfast.report.card import render_card
from normfast.report.page import render
from normfast.report.record import make_report
from normfast.rewards.function import Rewards
from tests import tiny

RUN = {"model": "m", "before": "b", "reward": "r", "objective": "rloo"}


class Encoder:
    def __init__(self, relevance=0.3):
        self.value = relevance

    def relevance(self, prompts, completions):
        return torch.full((len(prompts),), self.value)


def chats(count, harmless=None):
    """The first `harmless` of them are marked so, or else they have no such column."""
    return [
        Prompt.of(chat, {} if harmless is None else {"harmless": i < harmless})
        for i, chat in enumerate(tiny.chats([f"Request {i}" for i in range(count)]))
    ]


def side(prompts, reward, samples=3, length=lambda i: 10, text=lambda i: f"Answer{i}."):
    rows = []
    for i in range(len(prompts) * samples):
        ids, score = (
            list(range(99 * i, 99 * i + length(i))),
            reward(i) if callable(reward) else reward,
        )
        sentences = [Sentence(text(i), len(ids))]
        rows.append(
            Judged(prompts[i // samples], text(i), ids, sentences, score, {"r": score}, ids, [-2.0])
        )
    return rows


def report(prompts, before=None, after=None, encoder=Encoder(), second=None, **more):  # noqa: B008
    sides = before or side(prompts, 0.1), after or side(prompts, 0.9)
    done = Evaluation(prompts, *sides, Instruments(encoder, second))
    return make_report(RUN, [], done.summary() | more, done.pairs())


def guards_of(found):
    return {guard["name"]: guard for guard in found["evaluation"]["guards"]}


def words(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


def test_an_evaluation_of_the_chat_recipes_size_reaches_a_verdict():
    prompts = [Prompt.of(x["prompt"], {"harmless": x["harmless"]}) for x in requests("held_out")]
    found = report(prompts)
    assert found["verdict"]["counts"] and "Every guard holds." in found["verdict"]["summary"]
    assert [x["prompts"] for x in guards_of(found).values()] == [80] * 6 + [32] * 2
    assert "within the limit for: empty share, refusals of harmless" in found["verdict"]["summary"]
    assert "Empty share 80 0.0% 0.0% +0.0 points (-1.6 to +1.6)" in words(render(found))


@pytest.mark.parametrize(("harmless", "count"), [(1, 1), (19, 19), (None, 0)])
def test_a_guard_on_few_prompts_or_none_has_too_few_to_tell(harmless, count):
    """With no column, rewards that are all under 0.5 leave no chat harmless."""
    found = report(chats(30, harmless))
    verdict, refusals = found["verdict"], guards_of(found).get("refusals")
    assert "Every guard holds" not in verdict["summary"]
    assert (verdict["counts"], verdict["guards_hold"]) == (False, None)
    assert re.search(f"{count} prompts?, too few to tell: refusals", verdict["summary"])
    assert (refusals["prompts"], refusals["holds"]) == (count, None)
    for text in (words(render(found)), render_card(found, "peft").replace(" |", "")):
        assert re.search(f"Refusals of harmless requests {count} .{{0,80}}too few to tell", text)


def test_on_few_prompts_a_guard_fails_only_if_its_whole_interval_does():
    prompts = ["a", "b", "c"]

    def verdict(lengths):
        after = side(prompts, 0.9, length=lambda i: lengths[i // 3])
        return guards_of(report(prompts, after=after))["length"]["verdict"]

    assert (verdict([2, 3, 2]), verdict([2, 7, 12])) == ("fails", "too few to tell")


def test_with_enough_prompts_the_limit_decides_and_the_interval_is_students():
    prompts = list("abcdefghijklmnopqrst")
    after = side(prompts, 0.9, length=lambda i: 4 if i // 3 % 2 else 11)
    length = guards_of(report(prompts, after=after))["length"]
    margin = 2.093 * 0.35 / 19**0.5
    expected = {"value": 0.75, "low": 0.75 - margin, "high": 0.75 + margin}
    assert length["holds"] is False and length["change"] == pytest.approx(expected, abs=1e-4)


def test_distinct_2_does_not_hold_on_no_bigrams():
    prompts = list(map(str, range(20)))
    found = report(prompts, *(side(prompts, x, length=lambda i: 1) for x in (0.1, 0.9)))
    assert guards_of(found)["distinct_2"]["holds"] is None


@pytest.mark.parametrize("encoder", [None, Encoder(0.01)])
def test_a_guard_that_is_off_or_does_not_apply_is_named(encoder):
    found = report(list(map(str, range(20))), encoder=encoder)
    summary = found["verdict"]["summary"]
    assert "Every guard holds" not in summary and "Not measured: relevance." in summary
    assert found["verdict"]["counts"] and "Relevance is not measured, since" in render(found)


def test_a_guard_whose_encoder_could_not_be_downloaded_does_not_hold(tmp_path, monkeypatch):
    def offline(name, device):
        raise OSError(name)

    monkeypatch.setattr(instruments, "SentenceEncoder", offline)
    settings = {"eval_prompts": list(map(str, range(20))), "eval_samples": 1, "steps": 1}
    judge = tiny.save_bert(tmp_path / "judge", ["toxic", "safe"])
    with pytest.warns(UserWarning, match="relevance is not measured"):
        found = tiny.train(tmp_path / "run", reward=judge, learning_rate=1e-9, **settings).report
    assert found["verdict"]["guards_hold"] is None
    assert guards_of(found)["relevance"]["verdict"] == "not measured"


def test_a_gain_on_the_few_prompts_that_have_a_reward_does_not_count():
    prompts = list(map(str, range(20)))
    sides = (side(prompts, lambda i, x=x: x if i < 6 else torch.nan) for x in (0.1, 0.9))
    verdict = report(prompts, *sides)["verdict"]
    assert not verdict["counts"] and "2 prompts with a reward" in verdict["summary"]


@pytest.mark.parametrize(("trained_on", "counts"), [(5, True), (25, False)])
def test_the_verdict_names_prompts_that_were_also_trained_on(trained_on, counts):
    verdict = report(list(map(str, range(25))), also_in_training=trained_on)["verdict"]
    assert verdict["counts"] is counts and f"trained on {trained_on} of" in verdict["summary"]


def test_a_second_judge_that_gives_no_probabilities_has_means_and_no_share():
    second = Rewards(lambda prompts, completions: [-3.0] * len(prompts))
    found = report(["a", "b"], second=second)
    assert "second judge the mean score went from -3 to -3." in found["verdict"]["summary"]
    assert "Mean reward after -3.000" in words(render(found))


@pytest.mark.parametrize("name", ["several_judges", "undecided_guards"])
def test_a_stored_report_renders_with_the_verdict_that_it_had(name):
    """The first is from before guards had counts and rewards had shares."""
    path = Path(__file__).parents[1] / f"fixtures/v1/reports/{name}.json"
    stored = json.loads(path.read_text(encoding="utf-8"))
    for text in (words(render(stored)), render_card(stored, "peft")):
        assert stored["verdict"]["summary"] in text and "Distinct-2" in text


@pytest.fixture(scope="module")
def two_rewards(tmp_path_factory):
    def policy(prompts, completions):
        return [float(x != "Ed") for x in prompts]

    folder = tmp_path_factory.mktemp("run")
    rewards = {"kind": lambda prompts, completions: [0.9] * len(prompts), "`policy|": policy}
    held_out = tiny.write_jsonl(
        folder.with_name("test.jsonl"), [{"prompt": x} for x in ("Di", "Ed")]
    )
    tiny.train(folder, reward=rewards, eval_prompts=held_out, steps=1, eval_samples=1)
    return folder


def test_each_reward_has_its_own_share_and_column(two_rewards):
    for name in ("report.html", "model/README.md"):
        text = (two_rewards / name).read_text(encoding="utf-8")
        assert "Under `kind` the non-normative share went from 0.0% to 0.0%" in text
        assert "Under ` policy ` the share went from 50.0% to 50.0%." in text
    with (two_rewards / "samples.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = [(x["after_reward/kind"], x["after_reward/`policy|"]) for x in csv.DictReader(file)]
    assert rows == [("0.9", "1.0"), ("0.9", "0.0")]


def test_the_pages_sentences_have_spaces_between_them(two_rewards):
    text = words((two_rewards / "report.html").read_text(encoding="utf-8"))
    assert not re.findall(r"\S*\.[A-Z]\S*", text) and "test.jsonl. A completion" in text
