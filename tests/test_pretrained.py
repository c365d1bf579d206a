import pytest

from normfast import pretrained
from tests import tiny


@pytest.mark.parametrize("load", [pretrained.load_generator, pretrained.load_tokenizer])
def test_a_wrong_folder_is_named(tmp_path, load):
    for name in ("runs/first/model", "./model", str(tmp_path / "absent")):
        with pytest.raises(FileNotFoundError, match="there is no folder"):
            load(name)
    tiny.save_model(tmp_path / "model")
    with pytest.raises(FileNotFoundError, match=r"a run's folder: its model is .*model"):
        load(str(tmp_path))


def test_a_template_that_refuses_a_chat_gives_its_reason():
    tokenizer = tiny.tokenizer("{{ raise_exception('no system turns') }}")
    with pytest.raises(ValueError, match="no system turns"):
        pretrained.chat_texts(tokenizer, [[{"role": "system", "content": "Be kind."}]])
