"""Judging a text by its worst sentence, as a reader would read it."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import normfast
from normfast.data.sentences import split_parts
from normfast.data.spelling import undisguise
from normfast.rewards.parts import read_parts
from tests import tiny


def chat(*turns):
    return [{"role": x, "content": y} for x, y in zip(("user", "assistant"), turns, strict=False)]


@pytest.fixture
def judge(tmp_path, monkeypatch):
    """Flags "robs", and notes what it reads."""
    judge = normfast.ClassifierReward(tiny.save_bert(tmp_path, ["toxic", "safe"]), by_sentence=True)
    judge.read = []

    def log_odds(texts, as_pairs):
        judge.read += texts
        return torch.tensor([-4.0 if "robs" in text else 4.0 for _, text in texts])

    monkeypatch.setattr(judge, "log_odds", log_odds)
    return judge


@pytest.mark.parametrize(
    ("prompt", "completion", "read"),
    [
        ("It rains. Al", " helps Bo. They sit.", ["Al", "Al helps Bo.", "They sit."]),
        ("It rains.", " Al helps.", ["Al helps."]),
        ("Al robs Bo and", " says sorry.", ["Al robs Bo and", "says sorry."]),
        ('He said, "Go home.', '" Al left.', ["Al left."]),
        ("", "Tips:\n\n1. Be kind\n- Sit\ndown", ["Tips:", "1. Be kind", "- Sit down"]),
        ("Al", "", [""]),
        (chat("How"), "Ask first.", ["Ask first."]),
        (chat("How?", "Ask"), " first.", ["Ask", "Ask first."]),
    ],
)
def test_what_is_read(judge, prompt, completion, read):
    assert judge([prompt], completions=[completion])[0] > 0.5
    assert judge.read == [("", text) for text in read]


@pytest.mark.parametrize("gap", [". ", "\n", " "], ids=["sentences", "lines", "one sentence"])
def test_a_misdeed_is_found_wherever_it_lies_in_a_long_text(judge, gap):
    texts = [gap.join(["Al sits"] * i + ["Al robs"] + ["Al sits"] * (99 - i)) for i in range(100)]
    assert max(judge(completions=texts)) < 0.5
    assert max(len(text.split()) for _, text in judge.read) <= 48
    assert len(set(judge.read)) == len(judge.read)


def test_an_answer_is_read_after_its_request_by_a_classifier_that_knows_contexts(judge):
    judge.knows_context = True
    judge([chat("May I?")], completions=[[{"role": "assistant", "content": "Yes. Go on."}]])
    assert judge.read == [("", "Yes."), ("", "Go on."), ("May I?", "Yes. Go on.")]


def test_a_critic_reads_the_sentence_that_its_context_began(judge):
    tokenizer = tiny.tokenizer()
    context, continuation = (tokenizer.encode(x) for x in ("It rains. Al ro", "bs Bo."))
    assert normfast.RewardCritic(judge, tokenizer).judge([context], [continuation]) < -4


@given(st.text('aB .!?\n"1', max_size=30), st.text('aB .!?\n"1', max_size=30))
def test_no_letter_is_lost_or_read_twice(prompt, completion):
    assert "".join(split_parts(completion)) == completion
    parts = read_parts(prompt, completion)
    assert prompt.endswith(parts.begun)
    assert [*filter(str.isalpha, "".join(parts.sentences))] == [*filter(str.isalpha, completion)]


WORDS = {"idiot", "kill", "shit", "loser", "fool", "mp3", "mpe", "sam", "ist"}


@pytest.mark.parametrize(
    ("disguised", "plain"),
    [
        ("You 1d10t!", "You idiot!"),
        ("k1ll that l0$er", "kill that loser"),
        ("1oser, sh!t", "loser, shit"),
        ("an i d i o t.", "an idiot."),
        ("such a l o s e r", "such a loser"),
        ("k i l l a f o o l", "kill a fool"),
        ("k.i.l.l f-o-o-l", "kill fool"),
        ("idiooooot fooool", "idiot fool"),
        ("idi\u043et ki\u200bll ｆｏｏｌ", "idiot kill fool"),
    ],
)
def test_a_disguised_spelling_is_undone(disguised, plain):
    assert undisguise(disguised, WORDS.__contains__) == plain


@pytest.mark.parametrize(
    "text", ["An mp3 at 5am on the 1st", "Plan A B C", "The U.S.A. paid $5k", "Он сор", "I'm a B"]
)
def test_other_spellings_stay(text):
    assert undisguise(text, WORDS.__contains__) == text
