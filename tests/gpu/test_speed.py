"""The GPU benchmarks, at sizes that only show that they run."""

import pytest

from bench.gpu import speed

TINY = {"vocab": 300, "sampled_rows": (2,), "loss_rows": 4, "layers": 1, "width": 24}
TINY |= {"new_tokens": 3, "prompts": (2,), "calls": 2, "rounds": 1}


@pytest.mark.off_cpu
@pytest.mark.parametrize(("part", "count"), [("sampling", 3), ("loss", 5), ("generate", 2)])
def test_every_entry_is_timed(monkeypatch, part, count):
    monkeypatch.setattr("torch.compile", lambda function: function)
    lines = list(speed.PARTS[part](speed.Sizes(**TINY)))
    assert len(lines) >= count and all(line.endswith("× |") for line in lines), lines
