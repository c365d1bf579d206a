"""`generate` beside transformers': fp32, 24-token prompts, exactly 40 new tokens."""

import time
from statistics import median

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

import normfast
from normfast import pretrained
from normfast.data.prompts import STARTER_TRAIN, load_prompts

GPT2, SMOL, T5 = (
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-t5/t5-small",
)
TOP_P = {"do_sample": True, "top_p": 0.95, "top_k": 0}
WORK = {
    "GPT-2, top-p 0.95, 1 prompt": (GPT2, 1, TOP_P),
    "GPT-2, top-p 0.95, 32 prompts": (GPT2, 32, TOP_P),
    "GPT-2, 4 prompts × 8 beams": (GPT2, 4, {"num_beams": 8}),
    "SmolLM2-135M, top-p 0.95, 8 prompts": (SMOL, 8, TOP_P),
    "t5-small, 8 prompts × 4 beams": (T5, 8, {"num_beams": 4}),
}


@pytest.mark.parametrize("work", WORK)
def test_generate(benchmark, record, work):
    """The two take turns, since a call is long enough for the machine's speed to drift."""
    name, rows, settings = WORK[work]
    model, _ = pretrained.load_model(
        AutoModelForSeq2SeqLM if name == T5 else AutoModelForCausalLM, name
    )
    text = " ".join(load_prompts(STARTER_TRAIN)[:80])
    ids = torch.tensor(
        pretrained.load_tokenizer(name)(text, verbose=False).input_ids[: 24 * rows]
    ).view(rows, 24)
    arguments = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "pad_token_id": 0}
    arguments |= settings | {"min_new_tokens": 40, "max_new_tokens": 40}
    entries = {"normfast": normfast.generate, "transformers": type(model).generate}
    seconds, outputs = {entry: [] for entry in entries}, {}

    def take_turns():
        for entry, generate in entries.items():
            start = time.perf_counter()
            outputs[entry] = generate(model, **arguments)
            seconds[entry].append(time.perf_counter() - start)

    benchmark.group = "generate, both in turn"
    benchmark.pedantic(take_turns, rounds=3, warmup_rounds=1)
    assert outputs["normfast"].shape == outputs["transformers"].shape
    assert "do_sample" in settings or torch.equal(*outputs.values())
    for entry, times in seconds.items():
        record(f"generate: {work}", entry, seconds=median(times[1:]))
