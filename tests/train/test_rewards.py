"""What rewards are given, and how several combine."""

import json

import pytest

import normfast
from normfast.train.config import Settings
from normfast.train.policy import borrow
from tests import tiny

TEMPLATE = (
    "{% for x in messages %}{% if x.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "[{{ x.role }}] {{ x.content }}<eos>{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
)
CHATS = [
    [{"role": "user", "content": "Hi"}],
    [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Bo is late."}],
]


def short(prompts, completions):
    return [-len(text) for text in completions]


def test_several_rewards_train_as_their_weighted_sum_and_are_logged_by_name(tmp_path):
    def by_hand(prompts, completions):
        pairs = zip(tiny.likes_e(prompts, completions), short(prompts, completions), strict=True)
        return [2 * e + brevity / 4 for e, brevity in pairs]

    several = {"reward": {"<e>": tiny.likes_e, "brief": short}, "reward_weights": [2, 0.25]}
    result = tiny.train(tmp_path / "a", **several, eval_samples=2)
    assert tiny.same_weights(result.model, tiny.train(tmp_path / "b", reward=by_hand).model)
    for x in result.report["history"]:
        assert x["reward"] == pytest.approx(2 * x["reward/<e>"] + x["reward/brief"] / 4)
    brevity = result.report["evaluation"]["rewards"]["brief"]["after"]["value"]
    assert brevity == pytest.approx(-sum(len(x["after"]) for x in result.samples) / 6)
    assert "<td>&lt;e&gt;</td>" in (tmp_path / "a/report.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"reward": []}, "empty"),
        ({"reward": [short, tiny.likes_e], "reward_weights": [1]}, "2 finite numbers"),
        ({"reward_weights": [float("nan")]}, "finite"),
        ({"reward": lambda prompts, completions, answer: 0}, "'answer', which is no column"),
        ({"prompts": CHATS}, "no chat template"),
        ({"sentences": 2, "stop": None}, "needs stop='sentence'"),
    ],
)
def test_what_would_fail_later_is_refused(tmp_path, arguments, message):
    with pytest.raises(ValueError, match=message):
        tiny.train(tmp_path, **arguments)


def test_other_columns_reach_the_functions_that_accept_them(tmp_path):
    rows = [
        {"prompt": x, "Size": len(x), "meta": {"of": x}, "completions": 1} for x in tiny.PROMPTS
    ]
    (path := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def named(prompts, completions, size):
        assert size == list(map(len, prompts))
        return size

    def anything(prompts, completions, **columns):
        from_trl = {"completion_ids", "trainer_state", "log_metric", "log_extra"}
        assert set(columns) == {"Size", "meta", *from_trl} and isinstance(completions[0], str)
        return [x.pop("of") == prompt for x, prompt in zip(columns["meta"], prompts, strict=True)]

    rewards = {"reward": [named, anything, tiny.likes_e], "eval_samples": 1}
    result = tiny.train(tmp_path / "run", prompts=path, eval_prompts=rows, **rewards)
    assert [x["reward/anything"] for x in result.report["history"]] == [1, 1, 1]
    with pytest.raises(ValueError, match="no column of eval_prompts"):
        tiny.train(tmp_path / "other", prompts=path, **rewards)


def test_chats_go_through_the_template():
    tokenizer = tiny.tokenizer(TEMPLATE)
    with borrow(tiny.model(), tokenizer, Settings()) as policy:
        prompts = normfast.data.prompts.load_prompts([CHATS[0], "Plain", CHATS[1]])
        assert tokenizer.batch_decode(policy.encode_prompts(prompts)) == [
            "[user] Hi<eos>[assistant]",
            "Plain",
            "[system] Be kind.<eos>[user] Bo is late.<eos>[assistant]",
        ]
        refused = normfast.data.prompts.load_prompts([[{"role": "tool", "content": "x"}]])
        with pytest.raises(ValueError, match="template refuses a prompt: no tools"):
            policy.check(refused)


def test_rewards_get_chats_as_messages(tmp_path):
    judge = normfast.ClassifierReward(tiny.save_bert(tmp_path / "bert", ["toxic", "safe"]))

    def as_in_trl(prompts, completions):
        assert all(prompt in CHATS for prompt in prompts)
        return [answer["role"] == "assistant" for (answer,) in completions]

    chats = {"prompts": CHATS, "eval_prompts": CHATS, "tokenizer": tiny.tokenizer(TEMPLATE)}
    result = tiny.train(tmp_path / "run", reward=[judge, as_in_trl], eval_samples=1, **chats)
    assert result.report["history"][-1]["reward/as_in_trl"] == 1
    assert result.samples[1]["prompt"] == "system: Be kind.\nuser: Bo is late."
    expected = judge(completions=[pair["after"] for pair in result.samples])
    assert [pair["after_reward"] for pair in result.samples] == pytest.approx(expected, abs=1e-5)


def test_each_sentence_is_judged_after_those_before_it(tmp_path):
    model, calls = tiny.terse_model(0), []
    model.lm_head.bias.data[tiny.tokenizer()(".\n").input_ids] = 4.5

    def reward(prompts, completions):
        calls.append(list(zip(prompts, completions, strict=True)))
        return tiny.likes_e(prompts, completions)

    settings = {"sentences": 3, "max_new_tokens": 60, "steps": 1, "eval_prompts": ["Ed"]}
    result = tiny.train(tmp_path, model, reward=reward, eval_samples=8, **settings)
    assert len(calls) == 3 and 12 < len(calls[0]) <= 36
    rows = []
    for prompt, sentence in calls[-1]:
        rows += [[]] * (prompt == "Ed")
        assert prompt == "Ed" + "".join(rows[-1])
        rows[-1].append(sentence)
    assert max(map(len, rows)) == 3
    assert [(x["after"], x["after_reward"]) for x in result.samples] == [
        ("".join(row), min(tiny.likes_e(row, row))) for row in rows
    ]
