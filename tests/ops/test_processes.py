"""The native ops as a server uses them: from several threads, after a fork, and for a long time."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import normfast
from normfast.ops.linear import linear

linux = pytest.mark.skipif(sys.platform != "linux", reason="forks, or reads /proc")


def every_op(seed, vocab=9000):
    generator = torch.Generator().manual_seed(seed)
    hidden, head = (torch.randn(rows, 16, generator=generator) for rows in (8, vocab))
    rows, weights = torch.arange(8), torch.ones(8)
    logits = linear(hidden, head, None)
    leaves = logits.clone().requires_grad_(), hidden.requires_grad_(), head.requires_grad_()
    loss = normfast.scaled_cross_entropy(leaves[0], rows, weights)
    loss += normfast.linear_scaled_cross_entropy(hidden, head, rows, weights)
    return [
        normfast.sample(logits, top_k=50, seeds=rows + seed),
        normfast.sample(logits, top_p=0.9, seeds=rows + seed),
        normfast.filter_logits(logits, top_p=0.9),
        *normfast.beam_step(logits.view(2, 4, -1), torch.zeros(2, 4), 8),
        *torch.autograd.grad(loss, leaves),
    ]


def same(ours, expected):
    return all(torch.equal(*pair) for pair in zip(ours, expected, strict=True))


def test_threads_get_what_they_would_alone(set_threads):
    set_threads(2)
    expected = [every_op(seed) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(same, pool.map(every_op, range(16)), expected))


@linux
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_both_sides_of_a_fork_keep_their_threads_and_results(set_threads):
    set_threads(2)
    expected = every_op(0)

    def works():
        return same(every_op(0), expected) and torch.get_num_threads() == 2

    if not (child := os.fork()):
        try:
            signal.alarm(20)
            os._exit(not works())
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0 and works()


@linux
@pytest.mark.full
def test_memory_stays_flat_through_calls_and_refusals():
    def resident_after(calls):
        for seed in range(calls):
            every_op(seed, vocab=3000 + seed % 50 * 100)
            with pytest.raises(ValueError, match="NaN"):
                normfast.sample(torch.full((2, 3000), torch.nan))
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    settled = resident_after(500)
    assert resident_after(4000) - settled < 4 << 20  # a kilobyte a round
