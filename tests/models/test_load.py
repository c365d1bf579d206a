import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from normfast.models.load import load_generator, load_tokenizer
from tests import tiny


@pytest.mark.parametrize("load", [load_generator, load_tokenizer])
def test_a_wrong_folder_is_named(tmp_path, load):
    for name in ("runs/first/model", "./model", str(tmp_path / "absent")):
        with pytest.raises(FileNotFoundError, match="there is no folder"):
            load(name)


def test_a_runs_folder_stands_for_its_model(tmp_path):
    tiny.save_model(tmp_path / "model")
    assert tiny.same_weights(load_generator(str(tmp_path)), tiny.model())
    assert len(load_tokenizer(str(tmp_path))) == tiny.VOCAB


@pytest.fixture
def adapter(tmp_path):
    base = AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path / "base"))
    lora = LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)
    get_peft_model(base, lora).save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.mark.parametrize("beside_its_model", [False, True])
def test_a_pickled_adapter_is_not_loaded(adapter, beside_its_model):
    (adapter / "adapter_model.safetensors").unlink()
    torch.save({}, adapter / "adapter_model.bin")
    if beside_its_model:
        tiny.save_model(adapter)
    with pytest.raises(FileNotFoundError, match=r"no adapter_model\.safetensors"):
        load_generator(str(adapter))


def test_an_adapter_whose_base_model_is_gone_says_so(adapter):
    config = json.loads((path := adapter / "adapter_config.json").read_text())
    path.write_text(json.dumps(config | {"base_model_name_or_path": "/no/such/model"}))
    with pytest.raises(FileNotFoundError, match=r"base model \(/no/such/model\) cannot be found"):
        load_generator(str(adapter))
