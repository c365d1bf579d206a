"""The native way on a GPU. Run with --device=cuda, or --device=pretend."""

import pytest
import torch
from torch.testing import assert_close

import normfast
from normfast.ops import check, fused_step
from tests import tiny
from tests.decoding.test_native import VARIANTS, logits, varied, with_lora
from tests.gpu.test_loops import moved

pytestmark = [pytest.mark.off_cpu, pytest.mark.usefixtures("fused", "kept_graphs")]
IDS = torch.arange(5, 17).view(2, 6)


def assert_as_transformers(model, there):
    assert normfast.explain(there).way == "native"
    expected = logits(type(model).generate, model, IDS, new=3)  # an eager step, and a replay
    ours = logits(normfast.generate, there, IDS, new=3)
    assert_close(ours, expected, atol=5e-4, rtol=0)


def test_a_step_with_every_feature_is_the_references(device, dtype):
    assert check.step_agrees(device, dtype)


@pytest.mark.parametrize(
    ("architecture", "config"),
    [(x, {}) for x in tiny.NATIVE] + VARIANTS,
)
def test_every_family_gives_transformers_logits(device, architecture, config):
    model = varied(architecture, **config)
    assert_as_transformers(model, moved(model, device))


@pytest.mark.parametrize("architecture", ["llama", "qwen2"])
def test_joined_weights(device, architecture):
    model = varied(architecture)
    assert_as_transformers(model, normfast.patch(moved(model, device), frozen=True))


def test_unmerged_lora_is_not_joined(device):
    model = with_lora(varied("llama"), target_modules=["v_proj", "down_proj"])
    assert_as_transformers(model, normfast.patch(moved(model, device), frozen=True))


def test_fp32_adapters_on_a_bf16_model(device):
    model = with_lora(varied("llama").bfloat16())
    ours = logits(normfast.generate, moved(model, device), IDS[:1], new=2)
    assert_close(ours, logits(normfast.generate, model, IDS[:1], new=2), atol=0.15, rtol=0.03)


@pytest.mark.parametrize(("frozen", "most"), [(False, 13), (True, 10)])
def test_the_launches_of_a_llama_layer(device, counted, frozen, most):
    if device.type != "pretend":
        pytest.skip("only the pretend device lists a graph's launches")
    launches = []
    for layers in (1, 2):
        model = moved(tiny.model("llama", num_hidden_layers=layers).bfloat16(), device)
        with counted() as tally:
            normfast.patch(model, frozen=frozen).generate(IDS[:1], min_length=8, max_length=8)
        launches.append(tally.captured[0].launches)
    merges = 1  # attention's second launch, for long rows, which the device does not see
    assert launches[1] - launches[0] + merges == most


def test_weights_too_large_to_copy_are_not_joined():
    blocks, _ = check.example_blocks(torch.float32)
    assert fused_step.join_weights(blocks, 100) is blocks
    assert [len(x.mlp.up) for x in fused_step.join_weights(blocks, 1 << 20).blocks] == [1, 1, 1]


def test_without_triton_a_model_runs_the_packed_way(device, monkeypatch):
    monkeypatch.setattr(fused_step, "_import_failure", lambda: "No module named 'triton'")
    found = normfast.explain(moved(tiny.model("llama"), device))
    assert found.way == "packed" and "needs Triton: No module" in found.reasons[0]
