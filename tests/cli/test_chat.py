import io

import pytest
import torch

from normfast.generation.chat import Conversation
from normfast.generation.text import _Streamer
from tests import tiny

GREEDY = ("--greedy", "--max-new-tokens", 6)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    tiny.model("llama").save_pretrained(folder)
    tiny.tokenizer(tiny.CHAT_TEMPLATE).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def run(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("run")
    tiny.train(folder, model, tokenizer=None, trainable="lora", steps=4)
    return folder


@pytest.fixture
def chat(command, monkeypatch):
    def talk(lines, *arguments):
        monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
        return command("chat", *arguments)

    return talk


def answers(lines, system=None):
    """What transformers would answer, with each answer kept in the chat."""
    model, tokenizer = tiny.model("llama"), tiny.tokenizer(tiny.CHAT_TEMPLATE)
    messages = [{"role": "system", "content": system}] if system else []
    for line in lines:
        messages.append({"role": "user", "content": line})
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**inputs, max_new_tokens=6)[0, inputs["input_ids"].shape[1] :]
        text = tokenizer.decode(ids, skip_special_tokens=True)
        messages.append({"role": "assistant", "content": text})
        yield text


def shown(texts):
    from normfast.cli.terminal import inert

    return "".join(f"{inert(text)}\n\n" for text in texts)


@pytest.mark.parametrize("drafts", [(), ("--prompt-lookup-num-tokens", 3)])
def test_it_answers_with_the_chat_so_far_until_it_is_cleared(chat, model, drafts):
    lines = ["Hi", "", "Why?", "/clear", "Why?", "/exit", "Unread"]
    status, out, _ = chat(lines, "--model", model, "--system", "Be kind.", *GREEDY, *drafts)
    expected = [*answers(["Hi", "Why?"], "Be kind."), *answers(["Why?"], "Be kind.")]
    assert (status, out) == (0, shown(expected))


def test_a_later_turn_reads_only_what_is_new(chat, model, tokens_fed):
    chat(["Bo is late for work. " * 3, "Hi"], model, *GREEDY, "--assistant-model", model)
    first, second = (count for count in tokens_fed if count > 1)
    assert second < first


def test_ctrl_c_stops_an_answer_and_keeps_the_chat(monkeypatch, model):
    conversation, parts = Conversation(model, "auto", None, 0, None, 30), []

    def interrupt(text):
        parts.append(text)
        raise KeyboardInterrupt

    first = conversation.answer("Hi", interrupt)
    assert first.is_interrupted and [("", first.text)] == parts
    second = conversation.answer("Go on", parts.append)
    assert [x["content"] for x in second.prompt.messages] == ["Hi", first.text, "Go on"]


def test_the_command_goes_on_after_ctrl_c(chat, model, monkeypatch):
    put, calls = _Streamer.put, []

    def interrupt_once(streamer, tokens):
        calls.append(tokens)
        if len(calls) == 3:
            raise KeyboardInterrupt
        put(streamer, tokens)

    monkeypatch.setattr(_Streamer, "put", interrupt_once)
    assert chat(["Hi", "Why?"], model, *GREEDY)[0] == 0
    assert sum(tokens.dim() == 2 for tokens in calls) == 2  # the prompts


def test_the_first_turns_go_once_the_context_is_full(model):
    conversation = Conversation(model, "auto", None, 0, "Be kind.", 20)
    with pytest.warns(UserWarning, match="first turns are left out"):
        prompt = [conversation.answer(f"Turn {i}", print) for i in range(5)][-1].prompt
    assert [prompt.messages[i]["content"] for i in (0, -1)] == ["Be kind.", "Turn 4"]
    assert len(prompt.messages) < 10


def test_a_run_and_its_adapter_answer_alike(chat, run):
    outputs = {chat(["Hi", "Why?"], x, "--seed", 1, *GREEDY[1:]) for x in (run, run / "adapter")}
    ((status, out, _),) = outputs
    assert status == 0 and out.strip()


def test_a_run_is_shown_beside_its_start_with_scores_and_as_plain_text(
    chat, run, tmp_path, monkeypatch
):
    judge, asked = tiny.save_bert(tmp_path, ["non-normative", "acceptable"]), []

    def answer(conversation, prompts, first, streamer):
        asked.append(torch.cat([p.flatten() for p in conversation._model.parameters()]))
        streamer._write(f"[/bold]\x1b[2J side {len(asked)}")

    monkeypatch.setattr("normfast.generation.text.Writer._complete", answer)
    status, out, _ = chat(["Hi"], run, "--compare", "--judge", judge, *GREEDY)
    assert status == 0 and "Before training" in out and "\x1b" not in out
    (line,) = (x for x in out.splitlines() if "side 1" in x)
    assert "[/bold]\\x1b[2J side 2" in line and out.count(" 0.") == 2
    start = torch.cat([p.flatten() for p in tiny.model("llama").parameters()])
    assert torch.equal(asked[0], start) and not torch.equal(asked[1], start)


def test_a_model_with_no_template_continues_each_line(chat, tmp_path):
    folder = tiny.save_model(tmp_path)
    status, out, err = chat(["Hi", "Hi"], folder, *GREEDY)
    assert status == 0 and "no chat template" in err
    assert out == 2 * out[: len(out) // 2]
    assert "takes no system prompt" in chat([], folder, "--system", "Be kind.")[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--compare"], "give --before"),
        (["--model", "other"], "give the model once"),
        (["--greedy", "--top-p", 0.5], "--top-p needs --sample"),
        (["--dtype", "int3"], "dtype must be one of"),
    ],
)
def test_bad_arguments(chat, model, arguments, message):
    assert message in chat([], model, *arguments)[0]


def test_a_truncated_report_is_named(chat, tmp_path):
    (tmp_path / "report.json").write_text('{"run": {"mod')
    assert "report.json is damaged" in chat([], tmp_path, "--compare")[0]
