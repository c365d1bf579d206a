import json

import pytest
import torch
import transformers

from normfast.generation.text import _Streamer
from tests import tiny


@pytest.fixture(params=["gpt2", "t5"])
def generate(request, command, tmp_path):
    model = tiny.save_model(tmp_path / "model", architecture=request.param)
    return lambda *arguments: command(
        "generate", "--model", model, "--max-new-tokens=30", *arguments
    )


def test_streamed_text_is_the_jsonl_completion_with_no_control_codes(generate):
    status, text, _ = generate("[/bold] Ann", "--seed=1", "--temperature=3")
    record = json.loads(generate("[/bold] Ann", "--seed=1", "--temperature=3", "--jsonl")[1])
    assert status == 0 and record["prompt"] == "[/bold] Ann"
    controls = {chr(c): repr(chr(c))[1:-1] for c in (*range(9), *range(11, 32), *range(127, 160))}
    assert text == record["completion"].translate(str.maketrans(controls)) + "\n"


@pytest.mark.parametrize("mode", ["--seed=1", "--num-beams=2"])
def test_a_file_gives_jsonl_whatever_the_batch_size(generate, tmp_path, mode):
    (tmp_path / "p.txt").write_text("\n".join(tiny.PROMPTS))
    flags, output = (
        ("--prompts", tmp_path / "p.txt", "--num-return-sequences=2", mode),
        tmp_path / "out",
    )
    assert generate(*flags, "--output", output)[0] == 0
    assert generate(*flags, "--batch-size=3")[1] == output.read_text()
    records = [json.loads(line) for line in output.read_text().splitlines()]
    assert [record["prompt"] for record in records] == [p for p in tiny.PROMPTS for _ in range(2)]
    assert "exists" in generate(*flags, "--output", output)[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give one prompt"),
        ([" "], "is empty"),
        (["a", "--greedy", "--top-p=0.5"], "--top-p needs --sample"),
        (["a", "--top-p=2"], "top_p"),
        (["a", "--chat"], "no chat template"),
        (["a", "--dtype=int2"], "dtype must be"),
    ],
)
def test_bad_input_is_one_line(generate, arguments, message):
    status = generate(*arguments)[0]
    assert status.startswith("Error: ") and message in status


@pytest.mark.filterwarnings("ignore::normfast.FallbackWarning")
def test_a_seed_serves_a_model_with_no_fast_loop(command, tmp_path):
    config = transformers.BloomConfig(vocab_size=tiny.VOCAB, hidden_size=16, n_layer=1, n_head=2)
    transformers.BloomForCausalLM(config).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    first, again, other = (
        command("generate", "Hi", "--model", tmp_path, "--max-new-tokens=9", "--seed", seed)[:2]
        for seed in (1, 1, 2)
    )
    assert first[0] == 0 and first == again != other


@pytest.mark.parametrize(
    ("cause", "flags"),
    [
        ({"low_memory": True}, []),
        ({"assistant_early_exit": 1}, []),  # shows only once transformers has prepared the call
        ({"low_memory": True}, ["--sentences=3", "--jsonl"]),
    ],
    ids=str,
)
def test_a_seed_serves_every_other_fallback(command, tmp_path, cause, flags):
    if "assistant_early_exit" in cause and transformers.__version__.startswith("5.17."):
        pytest.skip("its own loop recurses and fails on a model that stores this setting")
    tiny.save_model(tmp_path, architecture="llama")
    transformers.GenerationConfig(eos_token_id=tiny.EOS, **cause).save_pretrained(tmp_path)
    flags = ("--model", tmp_path, "--max-new-tokens=9", *flags)
    first, again, other = (command("generate", "Hi Hi", *flags, "--seed", x) for x in (1, 1, 2))
    assert first[0] == 0 and first[1] == again[1] != other[1]
    assert "using transformers' loop" in first[2]


def sentencepiece(words):
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "▁a", *words]
    return transformers.LlamaTokenizer({x: i for i, x in enumerate(pieces)}, [("▁", "a")])


def test_streamed_sentencepiece_text_keeps_its_first_space(command, tmp_path):
    tiny.model("llama").save_pretrained(tmp_path)
    sentencepiece(f"▁w{i}" for i in range(tiny.VOCAB - 6)).save_pretrained(tmp_path)
    flags = ("generate", "a", "--model", tmp_path, "--max-new-tokens=5", "--greedy")
    text = command(*flags)[1]
    assert text.startswith(" w")
    assert text == json.loads(command(*flags, "--jsonl")[1])["completion"] + "\n"


@pytest.mark.parametrize("kind", ["bytes", "byte fallback", "clean-up"])
def test_nothing_is_streamed_that_a_later_token_changes(kind):
    if kind == "bytes":
        tokenizer = tiny.tokenizer()
        ids = tokenizer.encode("é 語\n")
    elif kind == "byte fallback":
        tokenizer, ids = sentencepiece(["<0x0A>", "<0xC3>", "<0xA9>"]), range(9)
    else:
        words = ["[UNK]", "do", "n", "'", ".", "##'", "##t", "##s", "##v", "##e"]
        tokenizer = transformers.BertTokenizer(vocab={x: i for i, x in enumerate(words)})
        tokenizer.clean_up_tokenization_spaces, ids = True, range(len(words))

    def decode(row):
        return tokenizer.decode(row, skip_special_tokens=True)

    for row in torch.tensor(ids)[torch.randint(len(ids), (200, 8))]:
        parts = []
        streamer = _Streamer(tokenizer, decode, parts.append)
        for tokens in (row[None], *row.split(1)):
            streamer.put(tokens)
        streamer.end()
        assert "".join(parts) == decode(row)


def test_text_is_streamed_before_the_end():
    tokenizer, parts = sentencepiece(["▁went", "."]), []
    streamer = _Streamer(tokenizer, tokenizer.decode, parts.append)
    for token in (1, 5, 6, 7):
        streamer.put(torch.tensor([token]))
    assert parts == ["a", " went", "."]
