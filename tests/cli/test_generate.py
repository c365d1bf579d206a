import json

import pytest
import transformers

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
        (["a", "--dtype=int4"], "dtype must be"),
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
