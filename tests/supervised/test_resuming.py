"""Supervised training goes on after Ctrl-C, an error or a kill, to the unbroken run's weights."""

import os
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pytest
import torch

import normfast
from tests import tiny

pytestmark = pytest.mark.usefixtures("interruptible")
CORPUS = pd.DataFrame({"text": tiny.PROMPTS * 4})


def finetune(folder, model=None, corpus=CORPUS, **settings):
    settings = {"eval_corpus": CORPUS, "batch_tokens": 16, "epochs": 2, **settings}
    model, tokenizer = model or tiny.model(), tiny.tokenizer()
    return normfast.finetune(model, corpus, folder, tokenizer=tokenizer, progress=False, **settings)


def contents(folder):
    return {x.relative_to(folder): x.is_file() and x.read_bytes() for x in folder.rglob("*")}


def ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


@contextmanager
def after_third(owner, name, action):
    """Call `action` at the end of the third call of a function. Yields the list of its calls."""
    torch.optim.AdamW([torch.zeros(1)])  # the first optimizer wraps its class's step
    original, calls = getattr(owner, name), []

    def counted(*args):
        calls.append(original(*args))
        if len(calls) == 3:
            action()

    counted.hooked = True
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, counted)
        yield calls


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    record = finetune(folder := tmp_path_factory.mktemp("unbroken"))
    assert not (folder / "checkpoint").exists()
    return record["steps"], contents(folder)


@pytest.mark.parametrize(
    ("owner", "name", "done", "in_place"),
    [(torch.Tensor, "backward", 2, False), (torch.optim.AdamW, "step", 3, True)],
)
def test_ctrl_c_in_finetune_loses_no_step(tmp_path, unbroken, owner, name, done, in_place):
    with after_third(owner, name, ctrl_c), pytest.raises(KeyboardInterrupt):
        finetune(tmp_path, model := tiny.model())
    assert any(tmp_path.rglob("*.safetensors"))
    with after_third(torch.optim.AdamW, "step", lambda: None) as calls:
        finetune(tmp_path, model if in_place else None, resume=True)
    assert (done + len(calls), contents(tmp_path)) == unbroken


def test_what_a_kill_would_leave_resumes(tmp_path, unbroken):
    run, left = tmp_path / "run", tmp_path / "left"
    with after_third(torch.Tensor, "backward", lambda: shutil.copytree(run, left)):
        finetune(run, checkpoint_seconds=0)
    (left / "checkpoint/.partial-x").mkdir()
    with after_third(torch.optim.AdamW, "step", lambda: None) as calls:
        finetune(left, resume=True)
    assert (2 + len(calls), contents(left)) == unbroken


def test_a_failure_while_the_result_lands_loses_nothing(tmp_path, unbroken):
    with after_third(Path, "rename", lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        finetune(tmp_path)
    assert not (tmp_path / "finetune.json").exists()
    finetune(tmp_path, resume=True)
    assert contents(tmp_path) == unbroken[1]


def test_a_file_that_appears_meanwhile_is_not_overwritten(tmp_path):
    theirs = tmp_path / "config.json"
    with (
        after_third(torch.Tensor, "backward", lambda: theirs.write_text("theirs")),
        pytest.raises(FileExistsError, match=r"See .*result instead"),
    ):
        finetune(tmp_path)
    assert theirs.read_text() == "theirs" and (tmp_path / "checkpoint/result/config.json").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"resume": False}, "already holds a run"),
        ({"epochs": 3}, "epochs=2, not 3"),
        ({"corpus": CORPUS[1:]}, "pass the corpus"),
        ({"model": tiny.model(seed=1)}, "pass the model"),
        ({"model": tiny.model(layer_norm_epsilon=0.1)}, "layer_norm_epsilon"),
    ],
)
def test_only_the_same_run_resumes(tmp_path, change, message):
    with after_third(torch.Tensor, "backward", ctrl_c), pytest.raises(KeyboardInterrupt):
        finetune(tmp_path)
    before = contents(tmp_path)
    with pytest.raises((ValueError, FileExistsError), match=message):
        finetune(tmp_path, **{"resume": True} | change)
    assert contents(tmp_path) == before


def test_a_classifier_with_dropout_resumes_to_the_same_weights(tmp_path):
    data = pd.DataFrame({"text": ["a helps b.", "a robs b."] * 4, "label": [1, 0] * 4})
    settings = {"encoder": str(tiny.save_bert(tmp_path / "bert")), "epochs": 2, "batch_size": 2}
    normfast.train_classifier(data, tmp_path / "whole", **settings)
    with after_third(torch.Tensor, "backward", ctrl_c), pytest.raises(KeyboardInterrupt):
        normfast.train_classifier(data, tmp_path / "parts", **settings)
    assert any(tmp_path.glob("parts/checkpoint/*.safetensors"))
    normfast.train_classifier(data, tmp_path / "parts", resume=True, **settings)
    assert contents(tmp_path / "parts") == contents(tmp_path / "whole")


def test_epochs_that_cannot_be_listed_are_refused_and_the_folder_stays_empty(tmp_path):
    with pytest.raises(MemoryError, match="lower epochs"):
        finetune(tmp_path, epochs=10**12)
    assert not contents(tmp_path)
