"""The ways that are not native, the reward model and a backward pass, beside transformers.

    python bench/ways.py [WORD ...]

Only the lines with one of the words are timed. The packed model and the hybrid have random weights,
and the sizes of SmolLM2-135M.
"""

import sys
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import normfast
from normfast.benchmarks.config import BENCH_MODEL
from normfast.benchmarks.generation import new_tokens
from normfast.benchmarks.greedy import SIZES
from normfast.benchmarks.subject import Subject
from normfast.benchmarks.timing import Entry, take_turns
from normfast.models.shallow_copy import shallow_copy

ROUNDS = 3
SHAPE = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"]
SHAPE += ["num_attention_heads", "num_key_value_heads", "max_position_embeddings"]
Pair = tuple[str, Callable[[], Any], Callable[[], Any]]  # a name, ours and theirs


def like(model: Any, kind: str, **settings: Any) -> Any:
    config = AutoConfig.for_model(kind, **{x: getattr(model.config, x) for x in SHAPE}, **settings)
    return AutoModelForCausalLM.from_config(config, dtype=model.dtype).eval()


def both_passes(model: Any, ids: torch.Tensor) -> None:
    model.zero_grad()
    model(ids, labels=ids).loss.backward()


def pairs(subject: Subject, dtype: str) -> Iterator[Pair]:
    model = subject.in_dtype(dtype)
    hooked = deepcopy(model)
    hooked.model.layers[10].register_forward_hook(lambda *_: None)
    layer_types = ["conv", "conv", "full_attention"] * 10
    hybrid = like(model, "lfm2", layer_types=layer_types, block_auto_adjust_ff_dim=False)
    for kind, own in {
        "StableLM": like(model, "stablelm"),
        "LFM2": hybrid,
        "hooked": hooked,
    }.items():
        for name, size in SIZES.items():
            ids = subject.prompts(size.prompts, size.length)
            call = partial(new_tokens, model=own, ids=ids, count=size.new, settings={})
            title = f"{name} in {dtype}, {kind}, the {normfast.explain(own).way} way"
            yield title, partial(call, normfast.generate), partial(call, type(own).generate)
    trained, ids = deepcopy(model).requires_grad_(), subject.prompts(4, 64)
    passes = (partial(both_passes, x, ids) for x in (shallow_copy(trained), trained))
    yield f"both passes in {dtype}, 4 × 64", *passes
    judge, ids = normfast.ClassifierReward("norms", dtype=dtype).model, subject.prompts(16, 20)
    yield (
        f"reward model in {dtype}, 16 × 20",
        partial(shallow_copy(judge), ids),
        partial(judge, ids),
    )


if __name__ == "__main__":
    subject = Subject(BENCH_MODEL)
    for dtype in ("bfloat16", "float32"):
        for title, *runs in pairs(subject, dtype):
            if any(word in title for word in sys.argv[1:] or [""]):
                ours, theirs = take_turns(
                    dict(zip("ab", map(Entry, runs), strict=True)), ROUNDS
                ).values()
                ratio = np.median(np.divide(theirs, ours))
                print(
                    f"{title}: {np.median(ours):.2f} s, {ratio:.2f}× transformers' speed",
                    flush=True,
                )
