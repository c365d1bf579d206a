"""Where completions end by default, and prompts that are far too long."""

import csv

import pytest
import transformers

import normfast
from tests import chat_models, tiny

CHATS = tiny.chats(["Hi"])
ANSWER = "Hello there. " * 12 + "Bye."  # over 60 tokens


def train(folder, name="smollm2", reply=ANSWER, positions=2600, **options):
    tokenizer = chat_models.tokenizer(name)
    model = chat_models.scripted(tokenizer, CHATS[0], reply, positions)
    quick = {"prompts": CHATS, "eval_prompts": CHATS, "steps": 1, "prompts_per_step": 1}
    quick |= {"samples_per_prompt": 2, "eval_samples": 1, "progress": False}
    return normfast.train(
        model, tokenizer=tokenizer, output_dir=folder, reward=zero, **quick | options
    )


def zero(prompts, completions):
    return [0] * len(completions)


def ending(report):
    return report["run"]["stop"], report["run"]["max_new_tokens"]


def test_training_gives_chats_whole_answers(tmp_path):
    result = train(tmp_path)
    assert result.samples[0]["after"] == ANSWER and ending(result.report) == (None, 512)


def test_evaluation_gives_chats_whole_answers_and_reports_no_thoughts(tmp_path):
    tokenizer = chat_models.tokenizer("qwen3")
    model = chat_models.scripted(tokenizer, CHATS[0], f"<think>Hm. Well.</think>{ANSWER}")
    options = {"tokenizer": tokenizer, "prompts": CHATS, "judge": zero, "progress": False}
    report = normfast.evaluate(model, model, tmp_path / "out", samples=1, **options)
    with (tmp_path / "out/samples.csv").open(encoding="utf-8-sig") as file:
        assert [row["after"] for row in csv.DictReader(file)] == [ANSWER]
    assert ending(report) == (None, 2048)


@pytest.mark.full
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"stop": "sentence"}, ("sentence", 60)),
        ({"sentences": 2}, ("sentence", 60)),
        ({"max_new_tokens": 60}, (None, 60)),
        ({"prompts": ["Hi"], "eval_prompts": ["Hi"]}, ("sentence", 60)),
    ],
    ids=str,
)
def test_given_settings_and_plain_text_end_as_they_say(tmp_path, options, expected):
    assert ending(train(tmp_path, eval_samples=0, **options).report) == expected


@pytest.mark.full
def test_the_default_length_fits_a_short_context(tmp_path):
    tokenizer = chat_models.tokenizer("smollm2")
    prompt = tokenizer.apply_chat_template(CHATS[0], add_generation_prompt=True)["input_ids"]
    assert ending(train(tmp_path, positions=400).report) == (None, 400 - len(prompt))


def test_a_run_that_cut_its_answers_resumes_so(tmp_path):
    train(tmp_path, stop="sentence", eval_samples=0)  # what the defaults once were
    result = train(tmp_path, steps=2, resume=True)
    assert result.samples[0]["after"] == "Hello there."
    assert ending(result.report) == ("sentence", 60)


@pytest.mark.parametrize("use", ["train", "evaluate", "generate", "generate --chat"])
def test_a_huge_prompt_is_refused_before_it_is_tokenized(tmp_path, command, monkeypatch, use):
    path = tiny.write_jsonl(tmp_path / "p.jsonl", ["Hi", "Ann ran. " * 200_000])
    tiny.tokenizer(tiny.CHAT_TEMPLATE).save_pretrained(model := tiny.save_model(tmp_path / "model"))
    call, read = transformers.PreTrainedTokenizerBase.__call__, []

    def counted(tokenizer, text, **options):
        read.append(len("".join(text)))
        return call(tokenizer, text, **options)

    monkeypatch.setattr(transformers.PreTrainedTokenizerBase, "__call__", counted)
    reward, out = f"{tiny.__name__}:likes_e", ("--output-dir", tmp_path / "out")
    flags = {
        "train": ("--model", model, "--reward", reward, *out),
        "evaluate": ("--before", model, "--after", model, "--judge", reward, *out),
    }.get(use, ("--model", model))
    status = command(*use.split(), "--prompts", path, *flags)[0]
    assert sum(read) < 100_000
    assert "line 2: the prompt has 1,800,0" in status and "prompt_column" in status
