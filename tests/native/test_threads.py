"""The CPU kernels with more threads than there are free cores."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import normfast
from tests import tiny

HERE = Path(__file__).parent


@pytest.mark.skipif(not shutil.which("g++"), reason="needs GCC")
def test_a_thread_that_has_no_core_holds_no_one_up(tmp_path):
    flags = "-std=c++17", "-fopenmp", "-DNORMFAST_ISA=baseline", "-DNORMFAST_LANES=4"
    source, program = HERE / "late_thread.cpp", tmp_path / "late_thread"
    subprocess.run(["g++", *flags, f"-I{HERE.parents[1]}/csrc", source, "-o", program], check=True)
    assert subprocess.check_output([program], text=True).split() == ["201"] * 37


@pytest.mark.parametrize(
    ("architecture", "sizes"),
    [("gpt2", {"n_embd": 256}), ("llama", {"hidden_size": 256, "intermediate_size": 512})],
)
def test_many_threads_give_the_logits_of_one(set_threads, architecture, sizes):
    model, ids = tiny.model(architecture, **sizes), torch.arange(5, 45).view(2, 20)
    results = []
    for threads in (1, 16):
        set_threads(threads)
        options = {"min_new_tokens": 20, "max_new_tokens": 20, "return_dict_in_generate": True}
        result = normfast.generate(model, ids, output_logits=True, **options)
        results.append(torch.stack(result.logits))
    assert torch.equal(*results)
