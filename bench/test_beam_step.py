"""`beam_step` beside torch's log_softmax, add and topk."""

import pytest
import torch

import normfast

SCORES = -5 * torch.rand(4, 8, generator=torch.Generator().manual_seed(0))


def eager(logits, beam_scores, count):
    return (logits.log_softmax(-1) + beam_scores[..., None]).flatten(1).topk(count)


@pytest.mark.parametrize("entry", ["normfast", "torch"])
def test_beam_step(measure, gpt2, entry):
    """Each is timed for some seconds, which outlasts a shared machine's brief changes of speed."""
    logits = gpt2["logits"][:32].view(4, 8, -1)
    buffer = torch.empty_like(logits)
    function, rounds = (normfast.beam_step, 20_000) if entry == "normfast" else (eager, 2000)
    best = measure(
        "beam_step, 4 × 8 × 50,257",
        entry,
        function,
        lambda: (buffer.copy_(logits), SCORES, 16),
        rounds,
    )
    torch.testing.assert_close(best[0], eager(logits, SCORES, 16).values, atol=1e-4, rtol=0)
