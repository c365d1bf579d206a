"""The GPU benchmarks, at sizes that only show that they run."""

import pytest

from bench.gpu import speed

TINY = {"vocab": 300, "sampled_rows": (2,), "loss_rows": 4, "layers": 1, "width": 24}
TINY |= {"new_tokens": 3, "prompts": (2,), "calls": 2, "rounds": 1}
TINY |= {"head_dim": 6, "positions": (5,), "model_rounds": 1}
LINES = {"sampling": 3, "loss": 5, "generate": 3, "rl_step": 2, "compiled_peer": 2}


@pytest.mark.off_cpu
@pytest.mark.parametrize(("part", "count"), LINES.items())
def test_every_entry_is_timed(monkeypatch, part, count):
    monkeypatch.setattr("torch.compile", lambda function: function)
    lines = list(speed.PARTS[part](speed.Sizes(**TINY)))
    assert len(lines) >= count and all(line.endswith("× |") for line in lines), lines
