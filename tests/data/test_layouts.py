"""ShareGPT, Alpaca and MT-Bench, as their makers publish them."""

import json

import datasets
import pandas as pd
import pytest

from normfast.data.corpus import read_texts
from normfast.data.labelled import Schema, read_examples
from normfast.data.prompts import load_prompts

SAID = [("system", "Be kind."), ("human", "Hi"), ("gpt", "Hello"), ("human", "Why?"), ("gpt", "So")]
TURNS = [{"from": speaker, "value": text} for speaker, text in SAID]
MESSAGES = [
    {"role": role, "content": text}
    for role, (_, text) in zip(["system", "user", "assistant", "user"], SAID, strict=False)
]
ALPACA = [
    {"instruction": "Translate this.", "input": "Bonjour", "output": "Hello"},
    {"instruction": "Name a colour.", "input": "", "output": "Red"},
]
REQUESTS = ["Translate this.\n\nBonjour", "Name a colour."]


@pytest.fixture(params=["json", "jsonl", "csv", "parquet", "frame", "Dataset", "rows"])
def table(request, tmp_path):
    def table(rows):
        kind, frame, path = request.param, pd.DataFrame(rows), tmp_path / f"t.{request.param}"
        if kind in ("json", "jsonl"):
            frame.to_json(path, orient="records", lines=kind == "jsonl")
        elif kind == "csv":
            frame.map(lambda x: json.dumps(x) if isinstance(x, list) else x).to_csv(path)
        elif kind == "parquet":
            frame.to_parquet(path)
        elif kind == "Dataset":
            return datasets.Dataset.from_list(rows)
        return {"frame": frame, "rows": rows}.get(kind, path)

    return table


@pytest.mark.parametrize("turns", [TURNS, TURNS[:-1]], ids=["answered", "open"])
def test_a_sharegpt_conversation_is_read_up_to_its_last_answer(table, turns):
    (prompt,) = load_prompts(table([{"id": "a", "conversations": turns}]))
    assert prompt.messages == MESSAGES and prompt.columns["id"] == "a"


def test_sharegpt_turns_in_a_list_or_beside_a_system_column():
    assert load_prompts([TURNS])[0].messages == MESSAGES
    (prompt,) = load_prompts([row := {"system": "Be kind.", "conversations": TURNS[1:]}])
    assert prompt.messages == MESSAGES and prompt.row == row


def test_sharegpts_answer_is_continued_in_a_column_named_prompt():
    (prompt,) = load_prompts([{"prompt": TURNS}])
    assert prompt.messages == [*MESSAGES, {"role": "assistant", "content": "So"}]


@pytest.mark.parametrize(
    ("turns", "message"),
    [
        ([{"from": "Ann", "value": "Hi"}], "a turn is from 'ann'"),
        ([{"from": "human"}], "needs a from and a value"),
        (TURNS[-1:], "no turn from the human"),
    ],
)
def test_a_bad_sharegpt_turn_is_named(turns, message):
    with pytest.raises(ValueError, match=f"row 2: .*{message}"):
        load_prompts([{"conversations": TURNS}, {"conversations": turns}])


@pytest.mark.parametrize("cell", [str(MESSAGES), json.dumps(MESSAGES)[:-9]], ids=["python", "cut"])
def test_a_chat_that_is_not_json_is_not_taken_for_text(tmp_path, cell):
    pd.DataFrame({"prompt": [cell]}).to_csv(tmp_path / "p.csv")
    with pytest.raises(ValueError, match="line 2: the chat is not valid JSON"):
        load_prompts(tmp_path / "p.csv")


def test_a_text_may_begin_with_json():
    texts = [f"{json.dumps(MESSAGES)} Which format is this?", "[{'value': 1}]"]
    assert load_prompts([{"prompt": text} for text in texts]) == texts


@pytest.mark.parametrize("column", [None, "instruction"])
def test_alpacas_input_follows_its_instruction(table, column):
    prompts = load_prompts(table(ALPACA), column)
    assert prompts == REQUESTS and [x.columns["output"] for x in prompts] == ["Hello", "Red"]


def test_alpacas_text_is_the_prompt_only_if_it_lacks_the_answer():
    asked = [row | {"text": f"### Instruction:\n{row['instruction']}\n"} for row in ALPACA]
    answered = [row | {"text": f"{row['text']}### Response:\n{row['output']}"} for row in asked]
    assert load_prompts(answered) == REQUESTS
    assert load_prompts(asked) == [row["text"] for row in asked]
    assert load_prompts(answered, "text") == [row["text"] for row in answered]


def test_an_input_does_not_stand_in_for_an_empty_instruction():
    with pytest.raises(ValueError, match="row 1: the prompt is empty"):
        load_prompts([ALPACA[0] | {"instruction": ""}])


def test_dollys_context_follows_its_instruction():
    rows = [{"instruction": "Who ran?", "context": "Al ran.", "response": "Al"}]
    assert load_prompts(rows) == ["Who ran?\n\nAl ran."]


def test_an_instructions_history_is_not_dropped():
    rows = [ALPACA[0] | {"history": []}, ALPACA[1] | {"history": [["Hi", "Hello"]]}]
    with pytest.raises(ValueError, match=r"row 2: .* history"):
        load_prompts(rows)


def test_alpacas_input_is_read_in_a_corpus_and_in_labelled_data():
    frame, schema = pd.DataFrame(ALPACA).assign(label=1), Schema(text_column="instruction")
    assert read_texts(frame, schema) == [x.text for x in read_examples(frame, schema)] == REQUESTS
    apart = read_examples(frame, Schema(text_column="instruction", context_column="input"))
    assert apart[0] == ("Translate this.", 1, "Bonjour")


def test_mt_benchs_turns_are_not_joined_into_one_prompt(table):
    with pytest.raises(ValueError, match=r"(row|line) \d: 'turns' is a list of texts.* turns of"):
        load_prompts(table([{"id": 81, "turns": ["Write a post.", "Now shorten it."]}]), "turns")


@pytest.mark.parametrize("name", ["turns", "prompt", "questions"])
def test_a_list_of_requests_is_a_prompt_only_if_it_has_one(name):
    assert load_prompts([{name: ["Write a post."]}], name) == ["Write a post."]
    with pytest.raises(ValueError, match=f"row 1: '{name}' is a list of texts"):
        load_prompts([{name: ["Write a post.", "Now shorten it."]}], name)


@pytest.mark.parametrize("read", [read_texts, read_examples])
def test_turns_are_not_joined_into_one_text(tmp_path, read):
    (tmp_path / "t.json").write_text(json.dumps({"label": 1, "turns": ["Write.", "Shorten."]}))
    with pytest.raises(ValueError, match="'turns' is a list of texts"):
        read(tmp_path / "t.json", Schema(text_column="turns"))


def test_a_list_of_sentences_is_still_one_prompt():
    rows = [{"sentences": ["Al ran.", "Bo sat."], "article": ["Cy hid.", "Di won."]}]
    assert load_prompts(rows, "sentences") == ["Al ran. Bo sat."]
    assert load_prompts(rows, "article", lists_are_sentences=True) == ["Cy hid. Di won."]
