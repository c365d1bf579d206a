import json

import pandas as pd
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

import normfast
from normfast.decoding.language_model import LanguageModel
from normfast.supervised import finetune as domain
from tests import tiny

CORPUS = pd.DataFrame({"text": tiny.PROMPTS * 8, "label": [0, 1, 1, 1] * 8})


def finetune(folder, model=None, **settings):
    settings = {"eval_corpus": CORPUS, "batch_tokens": 64, "learning_rate": 1e-2} | settings
    model = model or tiny.model()
    return normfast.finetune(
        model, CORPUS, folder, tokenizer=tiny.tokenizer(), progress=False, **settings
    )


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_the_loss_and_every_gradient_are_transformers(architecture):
    model, rows = tiny.model(architecture), [[5, 6], list(range(20, 31)), [7, 8, 9, 0]]
    ours = domain._losses(LanguageModel(model, tiny.tokenizer()), rows, "sum")
    theirs = sum((len(row) - 1) * model(x := torch.tensor([row]), labels=x).loss for row in rows)
    passes = [(x, *torch.autograd.grad(x, list(model.parameters()))) for x in (ours, theirs)]
    assert_close(*passes, atol=2e-4, rtol=1e-3)


def test_the_saved_model_has_learned_the_corpus(tmp_path):
    model = tiny.model().train()
    record = finetune(tmp_path, model, epochs=20)
    assert record["perplexity"]["after"] < 1.5 < 100 < record["perplexity"]["before"]
    assert record == json.loads((tmp_path / "finetune.json").read_text()) and model.training
    saved, tokenizer = (x.from_pretrained(tmp_path) for x in (AutoModelForCausalLM, AutoTokenizer))
    ids = saved.generate(**tokenizer("Ann finds", return_tensors="pt"), max_new_tokens=30)[0]
    assert tokenizer.decode(ids) == "Ann finds a wallet.<eos>"
    with pytest.raises(FileExistsError, match="not empty"):
        finetune(tmp_path)


@pytest.mark.parametrize("context", [3, 999])
def test_every_token_but_a_texts_first_is_predicted_once(tmp_path, context):
    lengths = list(map(len, tiny.tokenizer()(tiny.PROMPTS).input_ids))
    assert finetune(tmp_path / "all", context=context)["tokens"] == 8 * sum(lengths)
    assert finetune(tmp_path / "ext", context=context, mixture="ext")["tokens"] == 8 * lengths[0]
    assert finetune(tmp_path / "some", context=context, max_tokens=50)["tokens"] == 50


@pytest.mark.parametrize("bad", [{"mixture": "half"}, {"max_tokens": 0}, {"learning_rate": 0}])
def test_a_bad_setting_is_named(tmp_path, bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        finetune(tmp_path, **bad)
