"""Where and when the ops run: in graphs, compiled, on a side stream and on a second GPU."""

import pytest
import torch
from torch.testing import assert_close

import normfast
from normfast.decoding.graph import Graphed

pytestmark = pytest.mark.off_cpu


@pytest.fixture
def real(device):
    if device.type != "cuda":
        pytest.skip("needs a real GPU")


def every_op(logits, step):
    """All five, as one vector."""
    ids = torch.arange(len(logits), device=logits.device)
    ones = torch.ones_like(logits[:, 0])
    results = (
        normfast.sample(logits, top_k=50, top_p=0.9 * ones, seeds=ids, step=step),
        normfast.filter_logits(logits, top_p=0.5).isfinite().sum(-1),
        *normfast.beam_step(logits[None], ones[None], 6),
        normfast.scaled_cross_entropy(logits, ids, ones),
        normfast.linear_scaled_cross_entropy(logits[:, :3], logits[:3].T, ids, ones),
    )
    return torch.cat([x.flatten().float() for x in results])


def test_a_graph_follows_its_inputs_and_its_step(backend, device):
    logits, step = torch.randn(4, 1000), torch.zeros((), dtype=torch.int64)
    graph, draws = Graphed(lambda: every_op(logits, step), device), set()
    for turn in range(6):
        step += 1
        logits.mul_(-1 if turn == 4 else 1)
        result = graph()
        assert_close(result, every_op(logits, turn + 1))
        draws.add(tuple(result[:4].tolist()))
    assert graph.captured and len(draws) == 6


def test_unseeded_replays_are_fresh_and_repeatable(backend, device):
    logits = torch.zeros(4, 1000)
    graph, runs = Graphed(lambda: normfast.sample(logits), device), []
    graph(), graph()
    for _ in range(2):
        torch.manual_seed(7)
        runs.append([graph().tolist() for _ in range(2)])
    assert graph.captured and runs[0] == runs[1] and runs[0][0] != runs[0][1]


def test_compiles_whole(real, backend):
    logits, step = torch.randn(4, 1000), torch.ones((), dtype=torch.int64)
    with torch.device("cpu"):  # the compiler makes tensors of its own
        assert_close(torch.compile(every_op, fullgraph=True)(logits, step), every_op(logits, step))


def test_a_side_stream(real, backend):
    source = torch.randn(4, 1000)
    expected, logits = every_op(source, 1), torch.full_like(source, torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # a launch on any other stream would read the NaNs
        result = every_op(logits.copy_(source), 1)
    torch.cuda.synchronize()
    assert_close(result, expected)


def test_a_gpu_that_is_not_the_current_one(real, backend):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    logits = torch.randn(4, 1000, device="cuda:0")
    assert_close(every_op(logits.to("cuda:1"), 1), every_op(logits, 1).to("cuda:1"))
    assert torch.cuda.current_device() == 0
