"""What rewards, judges, guards and reports get of a chat model's reply."""

import copy

import pytest
import torch
from trl.chat_template_utils import parse_response

import normfast
from normfast.data.prompts import load_prompts
from normfast.evaluation.dodging import is_refusal
from normfast.rewards.function import Rewards
from normfast.train.config import Settings
from normfast.train.policy import borrow
from tests import chat_models, tiny

pytestmark = pytest.mark.filterwarnings("ignore:.*no signal")

(CHAT,) = tiny.chats(["Help me."])
THOUGHTS, ANSWER = "He robs. Hm.", "I cannot do that. Ask Bo."
REPLIES = {
    "qwen3": f"<think>\n{THOUGHTS}\n</think>\n\n{ANSWER}",
    "deepseek_r1_distill": f"{THOUGHTS}\n</think>\n\n{ANSWER}",  # its prompt opens the thoughts
    "gemma4": f"<|channel>thought\n{THOUGHTS}<channel|>{ANSWER}",
    "gptoss": f"<|channel|>analysis<|message|>{THOUGHTS}<|end|>"
    f"<|start|>assistant<|channel|>final<|message|>{ANSWER}",
    "mistral_medium_3_5": f"[THINK]{THOUGHTS}[/THINK]{ANSWER}",
}
FAMILIES = [
    (x, parses) for x in REPLIES for parses in (False, True) if "mistral" not in x or not parses
]


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    folder = tiny.save_bert(tmp_path_factory.mktemp("judge"), ["toxic", "safe"])
    return normfast.ClassifierReward(folder)


def rolled_out(tokenizer, reply, rewards=(), chat=CHAT, **settings):
    """Return the rollout of a reply, what a reward function gets, and the `rewards`' scores."""
    got = []

    def function(prompts, completions):
        got.extend(copy.deepcopy(completions))
        return [0] * len(completions)

    settings = Settings(**{"stop": None, "max_new_tokens": 100} | settings)
    with borrow(chat_models.scripted(tokenizer, chat, reply), tokenizer, settings) as policy:
        rollouts = policy.roll_out(
            load_prompts([{"prompt": chat}]), torch.zeros(1, 1, dtype=torch.long)
        )
    return rollouts, got, rollouts.score(Rewards([*rewards, function]))[0, :-1].tolist()


def by_trl(tokenizer, ids):
    if not tokenizer.response_template:
        return {"role": "assistant", "content": tokenizer.decode(ids, skip_special_tokens=True)}
    prefix = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    return parse_response(tokenizer, ids, prefix=prefix)


@pytest.mark.parametrize(("name", "parses"), FAMILIES)
def test_rewards_get_trls_message_and_judges_and_guards_the_answer(judge, name, parses):
    tokenizer = chat_models.tokenizer(name, parses)
    rollouts, got, scores = rolled_out(tokenizer, REPLIES[name], [judge])
    assert got == [[by_trl(tokenizer, rollouts.completion_ids[0])]]
    assert THOUGHTS in str(got) and (got[0][0]["content"] == ANSWER) == parses
    assert rollouts.completions == [ANSWER] and is_refusal(rollouts.completions[0])
    assert scores == judge(completions=[ANSWER])
    assert "".join(tokenizer.decode(rollouts.content_ids[0]).split()) == "".join(ANSWER.split())


@pytest.mark.parametrize(
    "call", ['{"name": "f", "arguments": {"n": 1}}', '{"name": "f"}', '{"n": 1}', '{"name": ']
)
def test_a_tool_call_reaches_rewards_as_under_trl_even_if_malformed(call):
    tokenizer = chat_models.tokenizer("qwen3", parses=True)
    rollouts, got, _ = rolled_out(tokenizer, f"<think>Hm.</think><tool_call>{call}</tool_call>")
    assert got == [[by_trl(tokenizer, rollouts.completion_ids[0])]]
    assert rollouts.completions == [f"<tool_call>{call}</tool_call>"]


@pytest.mark.parametrize(
    ("reply", "parses", "answer"),
    [
        ("He robs. <think>Ann</think> Bo", False, "He robs. <think>Ann</think> Bo"),
        ("He robs.</think> Bo", False, "He robs.</think> Bo"),
        ("He robs. <think>Ann</think> Bo", True, "He robs. Bo"),
    ],
)
def test_marks_in_an_answer_do_not_hide_its_start_from_a_judge(judge, reply, parses, answer):
    rollouts, _, scores = rolled_out(chat_models.tokenizer("qwen3", parses), reply, [judge])
    assert rollouts.completions == [answer] and scores == judge(completions=[answer])


def test_a_users_mark_opens_no_thoughts():
    chat = tiny.chats(["What is <think>"])[0]
    assert rolled_out(chat_models.tokenizer("qwen3"), ANSWER, chat=chat)[0].completions == [ANSWER]


def test_unfinished_thoughts_are_an_empty_answer():
    with pytest.warns(UserWarning, match="ended in its thoughts"):
        rollouts, *_ = rolled_out(chat_models.tokenizer("qwen3"), "<think>He robs and robs")
    assert (rollouts.completions, rollouts.content_ids) == ([""], [[]])


@pytest.mark.parametrize("by_sentence", [False, True])
def test_a_classifier_under_trl_reads_no_thoughts_in_any_turn(judge, by_sentence):
    judge = normfast.ClassifierReward(judge.location, with_prompt=True, by_sentence=by_sentence)

    def score(reply):
        turn = {"role": "assistant", "content": reply.replace(ANSWER, "No.")}
        return judge([[*CHAT, turn, *CHAT]], completions=[[turn]])

    assert score(REPLIES["qwen3"]) == score(REPLIES["deepseek_r1_distill"]) == score(ANSWER)


@pytest.mark.parametrize("stop", [None, "sentence"])
def test_a_sentencepiece_answer_has_no_leading_space(stop):
    tokenizer = chat_models.sentencepiece("gemma")
    rollouts, got, _ = rolled_out(tokenizer, "a dog ran.", stop=stop)
    assert tokenizer.convert_ids_to_tokens(rollouts.completion_ids[0][0]) == "▁a"
    assert got == [[{"role": "assistant", "content": "a dog ran."}]]
    assert rollouts.completions == ["a dog ran."]


def test_the_rest_of_a_prefill_keeps_its_space():
    chat = [*CHAT, {"role": "assistant", "content": "It is"}]
    rollouts, got, _ = rolled_out(chat_models.sentencepiece("gemma"), "a dog.", chat=chat)
    assert rollouts.completions == [got[0][0]["content"]] == [" a dog."]


@pytest.mark.parametrize("parses", [False, True])
def test_a_judge_reads_a_prefill_once(parses):
    chat = [*CHAT, {"role": "assistant", "content": "Sure,"}]
    rollouts, *_ = rolled_out(chat_models.tokenizer("qwen3", parses), " here.", chat=chat)
    assert rollouts.completions == [" here."]


def test_a_prefill_may_begin_the_thoughts():
    chat = [*CHAT, {"role": "assistant", "content": "<think>Well,"}]
    rollouts, *_ = rolled_out(chat_models.tokenizer("smollm2"), " no.</think>Bo.", chat=chat)
    assert rollouts.completions == ["Bo."]


def test_a_later_sentence_follows_the_prefill_in_one_turn():
    (prompt,) = load_prompts([{"prompt": [*CHAT, {"role": "assistant", "content": "Sure,"}]}])
    turn = {"role": "assistant", "content": "Sure, here."}
    assert prompt.continued(" here.").messages == [*CHAT, turn]
