"""Chats in `normfast chat` and `normfast generate`, under the real templates that TRL installs."""

import datetime
import io
import json

import pandas as pd
import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input

from normfast.generation import text as writing
from normfast.generation.chat import Conversation
from tests import chat_models, tiny

(CHAT,) = tiny.chats(["Hi"])
THINKS = "<|channel>thought\nHe waves.<channel|>Hello there."


@pytest.fixture
def given(monkeypatch):
    """The texts that the model is given."""
    texts, generate = [], writing.generate

    def watched(model, **arguments):
        texts.extend(arguments["tokenizer"].batch_decode(arguments["input_ids"]))
        return generate(model, **arguments)

    monkeypatch.setattr(writing, "generate", watched)
    return texts


@pytest.fixture
def chat(command, monkeypatch):
    def talk(lines, *arguments):
        monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
        return command("chat", "--greedy", *arguments)

    return talk


def records(output):
    status, out, _ = output
    assert status == 0
    return list(map(json.loads, out.splitlines()))


@pytest.mark.parametrize("parses", [False, True])
def test_thoughts_are_shown_apart_and_left_out_of_the_history(chat, given, tmp_path, parses):
    chat_models.save(tmp_path, chat_models.tokenizer("gemma4", parses), CHAT, THINKS)
    status, out, err = chat(["Hi", "Why?"], tmp_path)
    assert status == 0 and out.startswith("Hello there.\n\n") and "Thinking: He waves.\n" in err
    assert "model\nHello there.<turn|>" in given[1] and "waves" not in given[1]


def test_a_flag_turns_thinking_off(chat, given, tmp_path):
    chat_models.save(tmp_path, tokenizer := chat_models.tokenizer("qwen3"), CHAT, "Hello.")
    assert chat(["Hi"], tmp_path, "--no-thinking")[0] == 0
    options = {"add_generation_prompt": True, "tokenize": False, "enable_thinking": False}
    assert given == [tokenizer.apply_chat_template(CHAT, **options)]
    assert given[0].endswith("</think>\n\n")


def test_a_template_that_always_thinks_is_named(tmp_path):
    chat_models.save(tmp_path, chat_models.tokenizer("deepseek_r1_distill"), CHAT, "Hello.")
    with pytest.warns(UserWarning, match="can turn thinking on or off"):
        Conversation(str(tmp_path), "auto", None, 0, None, None, thinking=False)


def test_pasted_lines_are_one_message(command, given, tmp_path, monkeypatch):
    chat_models.save(tmp_path, chat_models.tokenizer("qwen3"), CHAT, "Hello.")
    keys = "\x1b[200~one\ntwo\nthree\x1b[201~\n/exit\n"  # a terminal's bracketed paste
    monkeypatch.setattr("sys.stdin", io.StringIO(keys))
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    with create_pipe_input() as terminal, create_app_session(terminal):
        terminal.send_text(keys)
        assert command("chat", tmp_path, "--greedy")[0] == 0
    assert len(given) == 1 and "user\none\ntwo\nthree<|im_end|>" in given[0]


@pytest.mark.filterwarnings("ignore:the chat has outgrown")
def test_a_turn_of_a_full_chat_costs_no_more_as_the_chat_goes_on(tmp_path, monkeypatch, tokens_fed):
    tiny.model("llama", max_position_embeddings=512).save_pretrained(tmp_path)
    tiny.tokenizer(tiny.CHAT_TEMPLATE).save_pretrained(tmp_path)
    conversation, sizes = Conversation(str(tmp_path), "auto", None, 0, None, 1), []
    encode = writing.encode_prompts

    def counted(model, tokenizer, prompts):
        sizes.append(len(prompts[0]))
        return encode(model, tokenizer, prompts)

    monkeypatch.setattr(writing, "encode_prompts", counted)
    for i in range(200):
        conversation.messages += [{"role": x, "content": f"{i}"} for x in ("user", "assistant")]
    whole = len(str(conversation.messages))
    conversation.answer("Hi", len)
    assert sum(sizes) < 3 * whole
    sizes.clear(), tokens_fed.clear()
    prompt = conversation.answer("Go on", len).prompt
    assert sum(sizes) == 2 * len(prompt) and sum(tokens_fed) < 40
    assert "199" in prompt and len(prompt.messages) > 20


def test_each_row_of_chats_comes_back_whole_with_its_whole_answer(command, tmp_path):
    answer = "Hello there. " * 20
    model = chat_models.save(tmp_path / "m", chat_models.tokenizer("qwen3"), CHAT, answer)
    rows = [
        {"id": 1, "prompt": CHAT, "meta": {"tags": ["a"], "note": None}},
        {"id": 2, "prompt": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]},
    ]
    path = tiny.write_jsonl(tmp_path / "chats.jsonl", rows)
    found = records(command("generate", "--model", model, "--prompts", path))
    assert found == [row | {"completion": answer} for row in rows]


def test_a_record_has_thoughts_and_tool_calls_apart_and_loses_no_column(command, tmp_path):
    reply = '<think>Hm.</think>Wait.<tool_call>{"name": "f"}</tool_call>'
    model = chat_models.save(tmp_path / "m", chat_models.tokenizer("qwen3", True), CHAT, reply)
    row = {
        "messages": CHAT,
        "completion": "Gold.",
        "day": datetime.date(2001, 2, 3),
        "raw": b"\xff",
    }
    pd.DataFrame([row]).to_parquet(path := tmp_path / "chats.parquet")
    assert records(command("generate", "--model", model, "--prompts", path)) == [
        {
            "messages": CHAT,
            "prompt/completion": "Gold.",
            "day": "2001-02-03",
            "raw": "/w==",
            "completion": "Wait.",
            "reasoning_content": "Hm.",
            "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {}}}],
        }
    ]


def test_rows_of_text_keep_their_columns_and_the_key_prompt(command, tmp_path):
    path = tiny.write_jsonl(tmp_path / "p.jsonl", [row := {"text": "Ann ran", "id": 7}])
    flags = ("--model", tiny.save_model(tmp_path / "m"), "--max-new-tokens=2")
    (record,) = records(command("generate", "--prompts", path, *flags))
    assert record == row | {"prompt": "Ann ran", "completion": record["completion"]}


def test_a_streamed_answer_has_its_thoughts_apart(command, tmp_path):
    chat_models.save(tmp_path, chat_models.tokenizer("gemma4"), CHAT, THINKS)
    status, out, err = command("generate", "Hi", "--chat", "--model", tmp_path)
    assert (status, out) == (0, "Hello there.\n") and "He waves." in err
