import json
import multiprocessing
import os
import shutil
from copy import deepcopy
from pathlib import Path

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import normfast
from normfast import tensor_file
from normfast.models.quantized_store import FILE
from tests import tiny
from tests.models.test_quantization import IDS, WIDE, logits, wide

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def folder(tmp_path):
    normfast.quantize(wide("llama"), bits=4).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("architecture", WIDE)
@pytest.mark.parametrize(("bits", "dtype"), [(8, torch.float32), (4, torch.bfloat16)])
def test_it_loads_with_the_logits_that_it_had(tmp_path, architecture, bits, dtype):
    small = normfast.quantize(wide(architecture).to(dtype), bits)
    small.generation_config.max_new_tokens = 3
    small.save_pretrained(tmp_path / "first")
    state = torch.get_rng_state()
    deepcopy(normfast.load_quantized(tmp_path / "first")).save_pretrained(tmp_path / "second")
    loaded = normfast.load_quantized(tmp_path / "second")
    for part in (x for x in loaded.modules() if isinstance(x, transformers.PreTrainedModel)):
        part.set_attn_implementation("eager")  # as the tiny model has it
    assert type(loaded) is type(small) and torch.equal(logits(loaded), logits(small))
    assert torch.equal(normfast.generate(loaded, IDS), normfast.generate(small, IDS))
    assert normfast.explain(loaded) == normfast.explain(small)
    assert torch.equal(state, torch.get_rng_state())


def test_the_commands_take_int4_and_a_saved_folder(command, folder, tmp_path_factory):
    source = tiny.save_model(
        tmp_path_factory.mktemp("floats"), architecture="llama", **WIDE["llama"]
    )
    arguments = "generate", "Ann finds", "--greedy", "--max-new-tokens", 9, "--model"
    status, text, _ = command(*arguments, source, "--dtype", "int4")
    assert status == 0 and text != command(*arguments, source)[1]
    assert (
        command(*arguments, folder)[:2]
        == command(*arguments, folder, "--dtype", "int4")[:2]
        == (0, text)
    )
    assert "in int4 already" in command(*arguments, folder, "--dtype", "int8")[0]


def test_a_saved_classifier_is_a_reward(tmp_path, monkeypatch):
    monkeypatch.setitem(tiny._SIZES, "hidden_size", 64)
    source = tiny.save_bert(tmp_path / "floats", ["negative", "positive"])
    reward = normfast.ClassifierReward(source, dtype="int8")
    reward.model.save_pretrained(tmp_path / "int8")
    reward.tokenizer.save_pretrained(tmp_path / "int8")
    loaded = normfast.ClassifierReward(tmp_path / "int8")
    assert loaded(completions=tiny.PROMPTS) == reward(completions=tiny.PROMPTS)


def test_no_one_takes_it_for_another_kind_of_model(folder):
    with pytest.raises(OSError, match=r"model\.safetensors"):
        transformers.AutoModelForCausalLM.from_pretrained(folder)
    with pytest.raises(ValueError, match="quantised LlamaForCausalLM"):
        normfast.ClassifierReward(folder)
    with pytest.raises(ValueError, match="int4 model is for generation"):
        tiny.train(folder / "run", folder)


def test_it_overwrites_no_model(folder, tmp_path_factory):
    floats = tiny.save_model(tmp_path_factory.mktemp("floats"))
    for taken in (folder, floats):
        before = {path: path.read_bytes() for path in taken.iterdir()}
        with pytest.raises(FileExistsError, match="another model's weights"):
            normfast.quantize(wide()).save_pretrained(taken)
        assert before == {path: path.read_bytes() for path in taken.iterdir()}
    with pytest.raises(FileNotFoundError, match="not quantised"):
        normfast.load_quantized(floats)


LAYER = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors, record: record.update(format_version=3), "upgrade normfast"),
        (lambda tensors, record: tensors.pop(f"{LAYER}.scales"), "damaged.*scales"),
        (lambda tensors, record: record["layers"][0].update(shape=[640, 64]), r"not a \[640, 64\]"),
        (lambda tensors, record: record["layers"][0].update(bits=8), "in 8 bits"),
        (lambda tensors, record: record["floats"].pop(1), "lacks model.layers.0"),
        (lambda tensors, record: tensors.update({"model.norm.weight": torch.ones(3)}), "shape"),
    ],
)
def test_a_changed_file_is_refused(folder, change, message):
    with safe_open(folder / FILE, "pt") as file:
        record = json.loads(file.metadata()["normfast"])
    tensors = {name: x.clone() for name, x in load_file(folder / FILE).items()}
    change(tensors, record)
    tensor_file.write(folder / FILE, tensors, record)
    with pytest.raises(ValueError, match=message):
        normfast.load_quantized(folder)


def test_a_file_that_was_cut_short_is_refused(folder):
    (folder / FILE).write_bytes((folder / FILE).read_bytes()[:-100])
    with pytest.raises(ValueError, match="damaged"):
        normfast.load_quantized(folder)


@pytest.fixture(params=["version 1", "this version"])
def either_version(request, tmp_path):
    if request.param == "this version":
        return request.getfixturevalue("folder")
    return shutil.copytree(FIXTURES / "v1/quantized", tmp_path / "copy")


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_file_that_ends_in_zeros_is_refused(either_version):
    path = either_version / FILE
    path.write_bytes(path.read_bytes()[:-8192] + bytes(8192))
    with pytest.raises(ValueError, match="damaged"):
        normfast.load_quantized(either_version)


def test_one_changed_bit_is_refused(folder):
    stored = bytearray((folder / FILE).read_bytes())
    stored[-5000] ^= 1
    (folder / FILE).write_bytes(stored)
    with pytest.raises(ValueError, match="checksum"):
        normfast.load_quantized(folder)


@pytest.mark.parametrize("version", [1, 2])
def test_a_config_with_another_head_dim_is_refused(tmp_path, version):
    """Every projection is quantised, so no float parameter has the heads' size."""
    sizes = WIDE["llama"] | {"head_dim": 16, "num_key_value_heads": 4, "tie_word_embeddings": False}
    normfast.quantize(tiny.model("llama", **sizes)).save_pretrained(tmp_path)
    if version == 1:
        with safe_open(tmp_path / FILE, "pt") as file:
            record = json.loads(file.metadata()["normfast"]) | {"format_version": 1}
        tensors = {name: x.clone() for name, x in load_file(tmp_path / FILE).items()}
        save_file(tensors, tmp_path / FILE, {"normfast": json.dumps(record)})
    normfast.load_quantized(tmp_path)
    change_config(tmp_path, head_dim=8)
    with pytest.raises(ValueError, match=r"config\.json"):
        normfast.load_quantized(tmp_path)


def test_a_changed_config_is_refused_though_every_shape_fits(folder):
    change_config(folder)  # which only lays the file out anew
    normfast.load_quantized(folder)
    change_config(folder, hidden_act="gelu")
    with pytest.raises(ValueError, match="hidden_act='gelu', and the model was saved with 'silu'"):
        normfast.load_quantized(folder)


@pytest.mark.parametrize("architecture", ["gpt2", "gemma", "t5", "bart"])
def test_a_tied_embedding_is_stored_once(tmp_path, architecture):
    model = wide(architecture)
    assert model.get_input_embeddings().weight is model.get_output_embeddings().weight
    normfast.quantize(model).save_pretrained(tmp_path)
    shapes = [x.shape for x in load_file(tmp_path / FILE).values()]
    assert model.get_input_embeddings().weight.shape not in shapes


@pytest.mark.full
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_smallest_chat_model_takes_under_100_mb_in_int4(tmp_path, dtype):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    normfast.quantize(model, bits=4).save_pretrained(tmp_path)
    assert sum(x.stat().st_size for x in tmp_path.iterdir()) < 100e6


def test_a_version_1_model_keeps_its_logits_when_saved_again(tmp_path):
    first = normfast.load_quantized(FIXTURES / "v1/quantized")
    first.save_pretrained(tmp_path)
    assert torch.equal(logits(normfast.load_quantized(tmp_path)), logits(first))


def test_a_version_2_model_gives_the_logits_that_it_gave():
    model = normfast.load_quantized(FIXTURES / "v2/quantized").float()
    expected = torch.tensor(json.loads((FIXTURES / "v2/quantized/logits.json").read_text()))
    torch.testing.assert_close(logits(model)[0, -1], expected, atol=0.03, rtol=0)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_what_a_killed_save_left_is_cleared_by_the_next(tmp_path):
    small = normfast.quantize(wide())

    def save_and_die():
        flush = os.fsync
        os.fsync = lambda x: os._exit(9) if list(tmp_path.glob(f"*/{FILE}")) else flush(x)
        small.save_pretrained(tmp_path)

    (child := multiprocessing.get_context("fork").Process(target=save_and_die)).start()
    child.join()
    assert child.exitcode == 9 and list(tmp_path.glob(f".partial-*/{FILE}"))
    small.save_pretrained(tmp_path)
    assert {x.name for x in tmp_path.iterdir()} == {FILE, "config.json", "generation_config.json"}
