import warnings
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch


@pytest.fixture
def counted(device, monkeypatch):
    """counted() is a context that counts the host's waits, and graphs captured and replayed."""

    @contextmanager
    def count():
        tally, graph = SimpleNamespace(replays=0, captured=[]), torch.cuda.CUDAGraph
        replay, capture_end = graph.replay, graph.capture_end

        def counting_replay(graph):
            tally.replays += 1
            replay(graph)

        def counting_capture(graph):
            capture_end(graph)  # to hold the graph would be to destroy it at an unsafe time
            tally.captured.append(SimpleNamespace(launches=getattr(graph, "launches", None)))

        with monkeypatch.context() as patch, warnings.catch_warnings(record=True) as caught:
            patch.setattr(graph, "replay", counting_replay)
            patch.setattr(graph, "capture_end", counting_capture)
            warnings.filterwarnings("always", ".*synchronizing CUDA operation")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield tally
            finally:
                torch.cuda.set_sync_debug_mode("default")
        tally.syncs = sum("a synchronizing CUDA operation" in str(w.message) for w in caught)

    return count


@pytest.fixture
def kept_graphs(monkeypatch):
    monkeypatch.setenv("NORMFAST_CUDA_GRAPHS", "keep")


@pytest.fixture
def fused(device, monkeypatch):
    """Gives the pretend device Triton, which a real one always has."""
    pytest.importorskip("triton")
    if device.type == "pretend":
        monkeypatch.setattr("tests.gpu.pretend.State.has_triton", True)
