"""What a model is given for a chat, under the real templates that TRL installs."""

import datetime

import pytest
import transformers

from normfast.data.prompts import load_prompts
from normfast.models.tokens import encode_prompts
from normfast.rewards.reward_model import RewardModel
from tests import chat_models, tiny

ALL = sorted(x.stem for x in chat_models.TEMPLATES.glob("*.jinja") if "training" not in x.stem)
MAIN = ["qwen3", "llama3_2", "gemma", "smollm2", "smolvlm"]  # the last reads only lists of parts
TURNS = [("user", "Who ran?"), ("assistant", "Ann did."), ("user", "How far?")]
MODEL = tiny.model(vocab_size=tiny.VOCAB + 8)


def chat(turns, form=str):
    return [{"role": role, "content": form(text)} for role, text in turns]


def parts(text):
    return [{"type": "text", "text": x} for x in (text[:2], text[2:])]


def given(tokenizer, messages):
    return tokenizer.decode(
        encode_prompts(MODEL, tokenizer, load_prompts([{"prompt": messages}]))[0]
    )


@pytest.mark.parametrize("name", MAIN)
def test_text_parts_and_strings_give_the_same_text(name):
    tokenizer = chat_models.tokenizer(name)
    text = given(tokenizer, chat(TURNS, parts))
    assert text == given(tokenizer, chat(TURNS))
    assert all(said in text for _, said in TURNS) and "'text'" not in text
    if name != "smolvlm":
        options = {"add_generation_prompt": True, "tokenize": False}
        assert text == tokenizer.apply_chat_template(chat(TURNS), **options)


@pytest.mark.full
@pytest.mark.parametrize("name", ALL)
def test_every_template_gets_every_turn(name):
    tokenizer = chat_models.tokenizer(name)
    for form in (str, parts):
        text = given(tokenizer, chat(TURNS, form))
        assert all(said in text for _, said in TURNS) and "'text'" not in text


@pytest.mark.parametrize("name", MAIN)
def test_a_prefill_in_parts_is_continued(name):
    text = given(chat_models.tokenizer(name), chat([*TURNS, ("assistant", "About")], parts))
    assert text.endswith("About") and "How far?" in text


def test_a_message_that_the_template_would_drop_is_refused():
    messages = chat([("developer", "Be brief."), *TURNS])
    with pytest.raises(ValueError, match=r"row 1: .* leaves out .* 'developer'"):
        given(chat_models.tokenizer("qwen3"), messages)


def test_a_template_prints_the_fixed_date():
    from normfast.models.templates import fixed_time

    tokenizer = chat_models.tokenizer("llama3_2")
    with fixed_time(datetime.datetime(2001, 2, 3)):
        assert "Today Date: 03 Feb 2001" in given(tokenizer, chat(TURNS))
    assert "2001" not in given(tokenizer, chat(TURNS))


@pytest.mark.parametrize("content", [" a mile.", "About a mile."])  # the second as if parsed
def test_a_reward_model_reads_text_parts_and_a_prefill_as_one_turn(content):
    model = transformers.AutoModelForSequenceClassification.from_config(
        tiny.model("llama", num_labels=1, max_position_embeddings=512).config
    )
    reward = RewardModel(model, chat_models.tokenizer("gemma"))
    begun = chat([*TURNS, ("assistant", "About")], parts)
    assert reward([begun], [chat([("assistant", content)])]) == reward(
        [chat(TURNS)], [chat([("assistant", "About a mile.")])]
    )
