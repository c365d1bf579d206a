import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors import SafetensorError

from normfast import tensor_file
from tests import tiny

KILLED = """
import os, signal, sys
from normfast import tensor_file
from tests import tiny

def save_and_die(tensors, path, metadata, save=tensor_file.save_file):
    save(tensors, path, metadata)
    if '"step": 5' in metadata["normfast"]:
        os.truncate(path, 100)
        os.kill(os.getpid(), signal.SIGKILL)

tensor_file.save_file = save_and_die
tiny.train(sys.argv[1], steps=6, checkpoint_every=5)
"""


def history(folder):
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) | {"seconds": 0} for line in lines]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def assert_resumes_exactly(tmp_path_factory):
    unbroken = tiny.train(tmp_path_factory.mktemp("unbroken"), steps=6, eval_samples=2)

    def check(folder, model=None):
        resumed = tiny.train(folder, model, steps=6, eval_samples=2, resume=True)
        assert tiny.same_weights(resumed.model, unbroken.model)
        assert history(folder) == history(unbroken.output_dir)
        assert resumed.samples == unbroken.samples  # so the reference is still the starting model
        assert not list(folder.rglob(".partial*"))

    return check


@pytest.mark.parametrize("same_object", [False, True])
def test_a_finished_run_is_extended(tmp_path, assert_resumes_exactly, same_object):
    first = tiny.train(tmp_path, steps=3)
    assert_resumes_exactly(tmp_path, first.model if same_object else None)


def test_a_kill_in_the_middle_of_a_checkpoint(tmp_path, assert_resumes_exactly):
    process = subprocess.run(
        [sys.executable, "-c", KILLED, tmp_path], cwd=Path(__file__).parents[2]
    )
    assert process.returncode == -signal.SIGKILL and len(history(tmp_path)) == 4
    assert_resumes_exactly(tmp_path)


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize(
    ("owner", "name", "done"), [(torch.Tensor, "backward", 3), (torch.optim.Adam, "step", 4)]
)
def test_ctrl_c_saves_whole_steps(tmp_path, monkeypatch, assert_resumes_exactly, owner, name, done):
    torch.optim.Adam([torch.zeros(1)])  # the first optimizer wraps its class's step
    original, calls = getattr(owner, name), []

    def interrupted(self):
        calls.append(original(self))
        if len(calls) == 4:
            os.kill(os.getpid(), signal.SIGINT)

    interrupted.hooked = True
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, name, interrupted)
        tiny.train(tmp_path, steps=6)
    with pytest.raises(ValueError, match=f"it has made {done} steps"):
        tiny.train(tmp_path, steps=1, resume=True)
    assert_resumes_exactly(tmp_path)


def test_a_failed_write_keeps_the_last_checkpoint(tmp_path, monkeypatch, assert_resumes_exactly):
    def full(tensors, path, metadata):
        path.write_bytes(b"half")
        raise SafetensorError("No space left on device")

    tiny.train(tmp_path, steps=2)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left"):
        patch.setattr(tensor_file, "save_file", full)
        tiny.train(tmp_path, steps=4, resume=True)
    assert_resumes_exactly(tmp_path)


@pytest.mark.parametrize("room", [0, 5_000, 100_000])
def test_a_disk_that_fills_is_named_and_the_last_checkpoint_opens(
    tmp_path, assert_resumes_exactly, room
):
    """The system refuses to write past `room` bytes of any file."""
    limits, stored = resource.getrlimit(resource.RLIMIT_FSIZE), {}

    def fill(record):
        stored.update(contents(tmp_path / "checkpoint"))
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))

    try:
        with pytest.raises(OSError, match=r"could not write .*state\.safetensors: .*too large"):
            tiny.train(tmp_path, steps=6, checkpoint_every=1, callback=fill)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path / "checkpoint") == stored
    assert_resumes_exactly(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"resume": False}, "already holds a run"),
        ({"seed": 1}, "seed=0, not 1"),
        ({"prompts": ["Other"]}, "the prompts"),
        ({"policy": tiny.model(seed=1)}, "the model"),
    ],
)
def test_another_run_is_refused_and_nothing_is_overwritten(tmp_path, change, message):
    tiny.train(tmp_path)
    before = contents(tmp_path)
    with pytest.raises((ValueError, FileExistsError), match=message):
        tiny.train(tmp_path, **{"resume": True, "steps": 5} | change)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("resume", [False, True])
def test_a_strangers_model_folder_is_not_overwritten(tmp_path, resume):
    before = contents(tiny.save_model(tmp_path / "model"))
    with pytest.raises(FileExistsError, match="choose another output_dir"):
        tiny.train(tmp_path, resume=resume)
    assert contents(tmp_path / "model") == before


def test_a_folder_in_use_is_refused(tmp_path):
    with pytest.raises(FileExistsError, match="still going"):
        tiny.train(tmp_path, reward=lambda prompts, completions: tiny.train(tmp_path, resume=True))


def test_a_damaged_checkpoint_is_named(tmp_path):
    tiny.train(tmp_path)
    os.truncate(tmp_path / "checkpoint/state.safetensors", 50)
    with pytest.raises(ValueError, match=r"state\.safetensors is damaged"):
        tiny.train(tmp_path, resume=True)


def test_an_interrupted_checkpoint_is_written_again(tmp_path, monkeypatch):
    save, steps = tensor_file.save_file, []

    def interrupt_the_second(tensors, path, metadata):
        steps.append(len(json.loads(metadata["normfast"])["history"]))
        if len(steps) == 2:
            raise KeyboardInterrupt
        save(tensors, path, metadata)

    monkeypatch.setattr(tensor_file, "save_file", interrupt_the_second)
    with pytest.raises(KeyboardInterrupt):
        tiny.train(tmp_path, steps=4)
    assert steps == [1, 4, 4]
