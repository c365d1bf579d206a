import json
from copy import deepcopy

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import normfast
from normfast.models.quantized_store import FILE
from tests import tiny
from tests.models.test_quantization import IDS, WIDE, logits, wide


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
        (lambda tensors, record: record.update(format_version=2), "upgrade normfast"),
        (lambda tensors, record: tensors.pop(f"{LAYER}.scales"), "damaged.*scales"),
        (lambda tensors, record: record["layers"][0].update(shape=[640, 64]), r"not a \[640, 64\]"),
        (lambda tensors, record: record["layers"][0].update(bits=8), "in 8 bits"),
        (lambda tensors, record: record["floats"].pop(0), "lacks model.embed_tokens"),
        (lambda tensors, record: tensors.update({"model.norm.weight": torch.ones(3)}), "shape"),
    ],
)
def test_a_changed_file_is_refused(folder, change, message):
    with safe_open(folder / FILE, "pt") as file:
        record = json.loads(file.metadata()["normfast"])
    tensors = {name: x.clone() for name, x in load_file(folder / FILE).items()}
    change(tensors, record)
    save_file(tensors, folder / FILE, {"normfast": json.dumps(record)})
    with pytest.raises(ValueError, match=message):
        normfast.load_quantized(folder)


def test_a_file_that_was_cut_short_is_refused(folder):
    (folder / FILE).write_bytes((folder / FILE).read_bytes()[:-100])
    with pytest.raises(ValueError, match="damaged"):
        normfast.load_quantized(folder)
