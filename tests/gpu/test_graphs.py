"""When graphs are captured, kept and destroyed. Run with --device=cuda, or --device=pretend."""

import gc

import pytest
import torch
from torch.testing import assert_close

import normfast
from normfast.decoding.graph import Graphed
from tests import tiny
from tests.gpu.test_loops import moved

pytestmark = pytest.mark.off_cpu
IDS, ENDLESS = torch.tensor([[5, 6, 7]]), {"eos_token_id": None, "max_new_tokens": 4}


def test_graphs_that_follow_one_another_keep_their_cublas_workspace(device):
    x = torch.eye(64, device=device)
    for factor in range(1, 4):
        graph = Graphed(lambda factor=factor: factor * (x @ x), device)
        assert [graph().sum().item() for _ in range(3)] == [64 * factor] * 3 and graph.captured
        del graph


def test_a_graph_outlives_a_sibling(device):
    x = torch.eye(64, device=device)
    first = Graphed(lambda: x @ x, device)
    first()
    for _ in range(2):
        Graphed(lambda: x @ x, device, first)()
    assert first().sum().item() == 64


@pytest.mark.parametrize("whose", ["normfast's", "the user's"])
def test_a_graph_in_the_garbage_does_not_end_a_capture(device, whose):
    x, calls = torch.ones(4, device=device), []
    if whose == "normfast's":
        held = [Graphed(lambda: x + 1, device)]
        held.append(Graphed(lambda: x + 2, device, held[0]))
        held[0](), held[1]()
    else:
        held = [torch.cuda.CUDAGraph()]
        with torch.cuda.stream(torch.cuda.Stream()):
            held[0].capture_begin()
            x + 1
            held[0].capture_end()

    def step():
        calls.append(None)
        if len(calls) == 2:  # the capture
            cycle = [held.copy()]
            cycle.append(cycle)
            held.clear()
            del cycle
            assert [[] for _ in range(10 * gc.get_threshold()[0])]
            if whose == "normfast's":
                gc.collect()
        return x + 3

    graph = Graphed(step, device)
    assert [graph().sum().item() for _ in range(2)] == [16, 16] and graph.captured
    assert gc.isenabled()
    gc.collect()


def captures(device, counted, way=None):
    """Return the graphs that each of two calls of a frozen model captures."""
    model, found = tiny.model("llama", num_hidden_layers=1), []
    there, expected = moved(model, device), model.generate(IDS, **ENDLESS)
    assert way in (None, normfast.explain(there).way)
    normfast.patch(there, frozen=True)
    for _ in range(2):
        with counted() as tally:
            assert_close(there.generate(IDS, **ENDLESS), expected)
        found.append(len(tally.captured))
    return found


@pytest.mark.parametrize(
    ("variable", "value", "expected"),
    [
        ("NORMFAST_CUDA_GRAPHS", "", [1, 1]),
        ("NORMFAST_CUDA_GRAPHS", "keep", [1, 0]),
        ("NORMFAST_CUDA_GRAPHS", "off", [0, 0]),
        ("NORMFAST_BACKEND", "reference", [0, 0]),
    ],
)
def test_graphs_last_for_one_call_unless_the_user_says_otherwise(
    device, counted, monkeypatch, variable, value, expected
):
    monkeypatch.setenv(variable, value)
    assert captures(device, counted) == expected


def test_steps_are_fused_without_graphs_too(fused, device, counted, monkeypatch):
    monkeypatch.setenv("NORMFAST_CUDA_GRAPHS", "off")
    assert captures(device, counted, "native") == [0, 0]


def test_an_unknown_choice_of_graphs_is_refused(device, counted, monkeypatch):
    monkeypatch.setenv("NORMFAST_CUDA_GRAPHS", "yes")
    with pytest.raises(ValueError, match=r"NORMFAST_CUDA_GRAPHS .*keep.*yes"):
        captures(device, counted)
