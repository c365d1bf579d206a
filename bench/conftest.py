"""Shared inputs, and the closing table of ratios.

In each group, a peer's median time is divided by that of each entry named "normfast...", from the
same run.
"""

from collections import defaultdict
from typing import Any

import pytest
import torch
from transformers import AutoModelForCausalLM

from normfast import pretrained
from normfast.data.prompts import STARTER_TRAIN, load_prompts
from normfast.ops import backend

_results: dict[str, dict[str, dict[str, float]]] = defaultdict(dict)


@pytest.fixture(scope="session")
def gpt2() -> dict[str, torch.Tensor]:
    """GPT-2's real states, logits and next tokens, at 1,024 places in running text."""
    name = "openai-community/gpt2"
    model, _ = pretrained.load_model(AutoModelForCausalLM, name)
    text = " ".join(load_prompts(STARTER_TRAIN)[:80])
    ids = torch.tensor(pretrained.load_tokenizer(name)(text, verbose=False).input_ids[:1025])
    with torch.no_grad():
        hidden = model.transformer(ids[:-1].view(16, 64)).last_hidden_state.flatten(0, 1)
        head = model.lm_head.weight.detach().clone()
        return {"hidden": hidden, "head": head, "logits": hidden @ head.T, "targets": ids[1:]}


@pytest.fixture
def record() -> Any:
    """record(group, entry, seconds=..., megabytes=...) enters a result in the closing table."""
    return lambda group, entry, **figures: _results[group].update({entry: figures})


@pytest.fixture
def measure(benchmark: Any, record: Any) -> Any:
    """Time `function(*setup())` on pytest-benchmark, with the set-up outside the clock."""

    def run(group: str, entry: str, function: Any, setup: Any, rounds: int) -> Any:
        benchmark.group = group
        result = benchmark.pedantic(
            function, setup=lambda: (setup(), {}), rounds=rounds, warmup_rounds=max(2, rounds // 10)
        )
        record(group, entry, seconds=benchmark.stats["median"])
        return result

    return run


def pytest_terminal_summary(terminalreporter: Any) -> None:
    write = terminalreporter.write_line
    terminalreporter.section("peer / normfast")
    write(", ".join(f"{k}: {v}" for k, v in backend.select(torch.device("cpu")).describe().items()))
    for group, entries in _results.items():
        write(group)
        ours = [figures for entry, figures in entries.items() if entry.startswith("normfast")]
        for entry, figures in entries.items():
            line = f"  {entry:<24}"
            for name, unit, scale in (("seconds", "ms", 1e3), ("megabytes", "MB", 1)):
                if name in figures:
                    line += f"{scale * figures[name]:>11.3f} {unit}"
                    line += "".join(f"{figures[name] / our[name]:>8.2f}×" for our in ours)
            write(line)
