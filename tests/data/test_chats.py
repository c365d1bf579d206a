"""The tokens that a row gives the model, against the text that TRL gives it."""

import json

import datasets
import pandas as pd
import pytest
import tokenizers
from trl.data_utils import apply_chat_template

from normfast.data.prompts import load_prompts
from normfast.generation import text as writing
from normfast.train.config import Settings
from normfast.train.policy import borrow
from tests import tiny

TOOLS = [{"type": "function", "function": {"name": "f", "description": "Finds it."}}]


def calling(**arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return [
        {"role": "user", "content": "Find it."},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "Found."},
    ]


@pytest.fixture(params=["train", "generate"])
def read_by_the_model(request, tmp_path, command, monkeypatch):
    """The texts of the tokens that the model is given for the prompts in a file."""

    def in_training(path, tokenizer):
        with borrow(tiny.model(), tokenizer, Settings()) as policy:
            return tokenizer.batch_decode(policy.encode_prompts(load_prompts(path)))

    def in_generate(path, tokenizer):
        seen, generate = [], writing.generate

        def watched(model, **arguments):
            seen.append(tokenizer.decode(arguments["input_ids"][0]))
            return generate(model, **arguments)

        monkeypatch.setattr(writing, "generate", watched)
        tokenizer.save_pretrained(tiny.save_model(tmp_path / "model", n_positions=512))
        flags = ("--model", tmp_path / "model", "--max-new-tokens=1", "--batch-size=1")
        assert command("generate", "--prompts", path, *flags)[0] == 0
        return seen

    return in_training if request.param == "train" else in_generate


def by_trl(row, tokenizer):
    return apply_chat_template(row, tokenizer, tools=row.get("tools"))["prompt"]


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet", "parquet of JSON"])
def test_a_row_gives_the_text_that_trl_gives(tmp_path, read_by_the_model, kind):
    tokenizer, (hello,) = tiny.tokenizer(tiny.CHAT_TEMPLATE), tiny.chats(["Hi"])
    rows = [
        {"prompt": calling(n=1), "tools": TOOLS, "chat_template_kwargs": {"brief": True}},
        {"prompt": calling(city="Rome")},
        {"prompt": hello, "chat_template_kwargs": {"brief": True}},
        {"prompt": [*hello, {"role": "assistant", "content": "Well,"}]},
    ]
    path = tmp_path / f"p.{kind.split()[0]}"
    if kind == "jsonl":
        rows.append({"prompt": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]})
        tiny.write_jsonl(path, rows := [*rows, {"prompt": calling(n=None)}])
    elif kind == "csv":
        pd.DataFrame([{k: json.dumps(x) for k, x in row.items()} for row in rows]).to_csv(path)
    else:
        mixed = {"on_mixed_types": "use_json"} if "JSON" in kind else {}
        datasets.Dataset.from_list(rows, **mixed).to_parquet(path)
    assert read_by_the_model(path, tokenizer) == [by_trl(row, tokenizer) for row in rows]


@pytest.mark.parametrize("kind", ["parquet", "Dataset", "DataFrame"])
def test_a_columnar_table_adds_no_nulls_to_tool_calls(tmp_path, kind):
    chats = [calling(name="Ann"), calling(city="Rome")]
    for chat in chats:
        chat[1]["content"] = ""
    data = datasets.Dataset.from_list([{"prompt": chat} for chat in chats])
    data.to_parquet(path := tmp_path / "p.parquet")
    source = {"parquet": path, "Dataset": data, "DataFrame": pd.read_parquet(path)}[kind]
    assert [prompt.messages for prompt in load_prompts(source)] == chats


def test_a_whole_conversation_is_not_taken_for_a_prompt(tmp_path):
    chat = [*tiny.chats()[0], {"role": "assistant", "content": "She returns it."}]
    for row in (chat, {"messages": chat}):
        with pytest.raises(ValueError, match="line 1: the chat ends with the assistant's answer"):
            load_prompts(tiny.write_jsonl(tmp_path / "p.jsonl", [row]))


def test_a_template_that_refuses_a_chat_gives_its_reason_and_the_row(tmp_path):
    tokenizer = tiny.tokenizer("{{ raise_exception('no system turns') }}")
    with pytest.raises(ValueError, match=r"prompts\[0\]: .*no system turns"):
        tiny.train(tmp_path, prompts=tiny.chats(), tokenizer=tokenizer)


def test_a_prompt_gets_one_bos_token(tmp_path, read_by_the_model):
    tokenizer = tiny.tokenizer()
    tokenizer.bos_token = "<eos>"
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<eos> $A", special_tokens=[("<eos>", tiny.EOS)]
    )
    path = tiny.write_jsonl(tmp_path / "p.jsonl", ["Hi", "<eos>Hi"])
    assert read_by_the_model(path, tokenizer) == ["<eos>Hi"] * 2
