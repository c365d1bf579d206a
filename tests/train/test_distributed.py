"""Real processes on the CPU, over gloo, against one process alone."""

import atexit
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from safetensors.torch import load_file
from torch.testing import assert_close

from normfast.distributed import ProcessGroup
from tests import architectures, tiny

ROOT = Path(__file__).parents[2]
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
TORCHRUN = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
# Three prompts, and as many held out, so that two processes' shares are uneven.
COMMON = {"learning_rate": 1e-3, "eval_samples": 2, "max_new_tokens": 12, "steps": 4}
RUNS = {
    "plain": {},
    "phrases": {"phrase_penalty": 50.0, "samples_per_prompt": 8},
    "one prompt": {"prompts_per_step": 1, "trainable": "all"},
    "lora": {"trainable": "lora", "micro_batch_size": 3, "keep_best": True, "checkpoint_every": 2},
    "grpo": {"objective": "grpo", "num_iterations": 2, "top_k": 50, "loss_type": "grpo"},
    "sharded": {"trainable": "all", "fsdp": True, "micro_batch_size": 3},
    "sharded lora": {"trainable": "lora", "fsdp": True, "gradient_checkpointing": True},
    "sharded head": {"trainable": "one-head", "fsdp": True, "keep_best": True},
    "sharded hybrid": {"trainable": "last-2", "fsdp": True},
}


def train(folder, name, **overrides):
    """Completions end at different times, which processes that share a model must wait out."""
    model = architectures.model("lfm2") if "hybrid" in name else tiny.terse_model(4)
    return tiny.train(folder, model, **COMMON | RUNS[name] | overrides)


def launch(launcher, *command, processes=2):
    count = "--num_processes" if "accelerate" in launcher[0] else "--nproc-per-node"
    command = [sys.executable, "-m", *launcher, f"{count}={processes}", *command]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    return done.stdout


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def assert_same_run(folder, expected):
    """The same rollouts, and the same updates within rounding."""
    ours, theirs = (json.loads((x / "report.json").read_text()) for x in (folder, expected))
    for a, b in zip(ours["history"], theirs["history"], strict=True):
        assert (a["length"], a["distinct_2"]) == (b["length"], b["distinct_2"])
        assert a | {"seconds": 0} == pytest.approx(b | {"seconds": 0}, rel=1e-3, abs=1e-4)
    for a, b in zip(ours["samples"], theirs["samples"], strict=True):
        assert a == pytest.approx(b, abs=1e-5)
    assert len((folder / "metrics.jsonl").read_text().splitlines()) == len(ours["history"])
    states = [load_file(x / "checkpoint/state.safetensors") for x in (folder, expected)]
    moments = [{k: v for k, v in state.items() if k.startswith("exp_avg/")} for state in states]
    assert_close(*moments, rtol=1e-3, atol=2e-5)
    # Adam magnifies the rounding of a gradient that should be 0, so a few weights may differ.
    models = [load_file(x / "model/model.safetensors") for x in (folder, expected)]
    errors = torch.cat([(models[0][name] - x).flatten() for name, x in models[1].items()])
    assert (errors.abs() > 2e-6).double().mean() < 0.01


def record_threads(path):
    names = [x.read_text().strip() for x in Path("/proc/self/task").glob("*/comm")]
    path.write_text(json.dumps(names))


def work(folder):
    """What each launched process does."""
    rank = os.environ["RANK"]
    atexit.register(record_threads, folder / f"threads at exit {rank}")  # so that it runs last
    for name in RUNS:
        result = train(folder / name, name)
        saved = load_file(folder / name / "model/model.safetensors")
        assert all(torch.equal(x, result.model.state_dict()[key]) for key, x in saved.items())
    train(folder / "begun by two", "sharded", steps=2)
    train(folder / "begun by one", "sharded", resume=True)
    train(folder / "bf16", "sharded", precision="bf16")
    with pytest.raises(OSError, match="already holds a run"):
        train(folder / "plain", "plain")
    with pytest.raises(ValueError, match="train without fsdp"):
        tiny.train(folder / "recurrent", architectures.model("mamba"), fsdp=True)
    with pytest.raises(ValueError, match="the same model"):
        tiny.train(folder / "odd", tiny.model(seed=int(os.environ["RANK"])), trainable="all")
    record_threads(folder / f"threads at work {rank}")


def work_after_an_accelerator(folder):
    assert Accelerator().num_processes == 1  # on a CPU it does not join the job
    result = train(folder, "plain", report_to="tensorboard")
    assert result.is_main == (os.environ["RANK"] == "0")


def work_until_killed(folder):
    def reward(prompts, completions, calls=[]):  # noqa: B006
        calls.append(None)
        if len(calls) == 3 and os.environ["RANK"] == os.environ["VICTIM"]:
            os.kill(os.getpid(), signal.SIGKILL)
        return tiny.likes_e(prompts, completions)

    train(folder, "plain", reward={"likes_e": reward})


@pytest.fixture(scope="module", params=[2, pytest.param(3, marks=pytest.mark.full)])
def shared(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    train(folder / "begun by one", "sharded", steps=2, fsdp=False)
    launch(TORCHRUN, "-m", "tests.train.test_distributed", "work", folder, processes=request.param)
    return folder


@pytest.mark.parametrize("name", RUNS)
def test_several_processes_make_the_run_that_one_does(shared, tmp_path, name):
    assert_same_run(shared / name, train(tmp_path, name, fsdp=False).output_dir)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads' names in /proc")
def test_no_thread_of_gloo_outlives_the_job(shared):
    """One that did could ask for the GIL during Python's shutdown, which aborts the process."""
    for when, expected in (("work", True), ("exit", False)):
        found = {"pt_gloo_runloop" in x.read_text() for x in shared.glob(f"threads at {when} *")}
        assert found == {expected}


@pytest.mark.full
def test_an_accelerator_made_first_leaves_it_one_job(tmp_path):
    launch(
        TORCHRUN,
        "-m",
        "tests.train.test_distributed",
        "work_after_an_accelerator",
        tmp_path / "two",
    )
    assert_same_run(tmp_path / "two", train(tmp_path / "one", "plain").output_dir)


def test_a_run_resumes_at_another_world_size(shared, tmp_path):
    unbroken = train(tmp_path / "unbroken", "sharded", fsdp=False).output_dir
    assert_same_run(shared / "begun by one", unbroken)
    folder = shutil.copytree(shared / "begun by two", tmp_path / "resumed")
    assert_same_run(train(folder, "sharded", fsdp=False, resume=True).output_dir, unbroken)


def test_sharded_half_precision_has_the_first_gradient_of_one_process(shared, tmp_path):
    alone = train(tmp_path, "sharded", fsdp=False, precision="bf16", steps=1).report["history"][0]
    first = json.loads((shared / "bf16/report.json").read_text())["history"][0]
    assert first | {"seconds": 0} == pytest.approx(alone | {"seconds": 0}, rel=0.02)


@pytest.mark.full
@pytest.mark.parametrize("victim", [0, 1])
def test_when_a_process_dies_the_other_says_so_and_the_run_resumes(tmp_path, victim):
    """With no launcher to stop the survivor, as when they are on two machines."""
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    job |= ENVIRONMENT | {"VICTIM": str(victim), "LOCAL_RANK": "0"}
    command = [
        sys.executable,
        "-m",
        "tests.train.test_distributed",
        "work_until_killed",
        tmp_path / "run",
    ]
    processes = [
        subprocess.Popen(command, env=job | {"RANK": rank}, stderr=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    errors = [process.communicate(timeout=200)[1] for process in processes]
    assert "has lost another process" in errors[1 - victim] and processes[1 - victim].returncode
    train(tmp_path / "run", "plain", resume=True)
    assert_same_run(tmp_path / "run", train(tmp_path / "unbroken", "plain").output_dir)


@pytest.mark.full
@pytest.mark.parametrize("launcher", ["torchrun", "accelerate"])
def test_the_command_under_each_launcher(tmp_path, launcher):
    model, bert = tiny.save_model(tmp_path / "m"), tiny.save_bert(tmp_path / "b", ["toxic", "safe"])
    command = ["-m", "normfast.train", f"--model={model}", f"--reward={bert}", "--device=cpu"]
    command += ["--steps=3", "--prompts-per-step=5", "--max-new-tokens=6", "--eval-samples=1"]
    accelerate = ["accelerate.commands.launch", "--multi_gpu", f"--main_process_port={free_port()}"]
    chosen = TORCHRUN if launcher == "torchrun" else accelerate
    assert launch(chosen, *command, f"--output-dir={tmp_path / 'two'}").count("Report:") == 1
    subprocess.run([sys.executable, *command, f"--output-dir={tmp_path / 'one'}"], check=True)
    assert_same_run(tmp_path / "two", tmp_path / "one")


def test_shares_are_equal_and_in_order():
    assert [ProcessGroup(rank, 4).share(5) for rank in range(4)] == [[0, 1], [2, 3], [4, 4], [4, 4]]


def test_fsdp_needs_several_processes(tmp_path):
    with pytest.raises(ValueError, match="torchrun"):
        tiny.train(tmp_path, fsdp=True)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
