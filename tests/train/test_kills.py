"""Runs killed at random moments resume to the unbroken run's weights."""

import multiprocessing
import random
import time

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from tests import tiny

pytestmark = pytest.mark.full
KILLS = 20
RUN = {"steps": 8, "checkpoint_every": 1, "trainable": "lora", "eval_samples": 1}


def run(folder, started):
    torch.set_num_threads(1)
    tiny.train(folder, resume=True, callback=lambda _: started.set(), **RUN)


def is_writing(folder):
    return any((folder / "checkpoint").glob(".partial-*"))


def test_twenty_kills(tmp_path):
    context, rng = multiprocessing.get_context("forkserver"), random.Random(0)
    context.set_forkserver_preload(["normfast.train", "normfast.report.page", "peft", __name__])

    def start(folder):
        process = context.Process(target=run, args=(folder, started := context.Event()))
        process.start()
        return process, started

    def finish(folder):
        process, started = start(folder)
        while process.is_alive() and not started.wait(0.01):
            pass
        begun = time.monotonic()
        process.join()
        assert process.exitcode == 0 and not list(folder.rglob(".partial-*"))
        return load_file(folder / "model/model.safetensors"), time.monotonic() - begun

    (expected, seconds), kills, in_writes = finish(tmp_path / "unbroken"), 0, 0
    for attempt in range(5 * KILLS):
        process, started = start(folder := tmp_path / str(attempt))
        assert started.wait(120)
        time.sleep(delay := rng.uniform(0, seconds))
        if not process.is_alive():  # the unbroken run was timed on a busier machine
            seconds = delay
        while kills % 2 and process.is_alive() and not is_writing(folder):
            pass  # every other kill waits for a checkpoint to be half-written
        process.kill()
        process.join()
        if process.exitcode:
            kills, in_writes = kills + 1, in_writes + is_writing(folder)
            assert_close(finish(folder)[0], expected, rtol=0, atol=0)
        if kills == KILLS:
            break
    assert kills == KILLS and in_writes >= KILLS // 4
