"""Decoding with drafts, beside plain decoding and transformers' assisted decoding.

    python bench/drafts.py speed [WORKLOAD ...]
    python bench/drafts.py tokens

docs/benchmarks.md has the results.
"""

import sys
import time
from collections.abc import Sequence
from functools import partial
from typing import Any
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import normfast
from normfast.data.written_tables import requests
from normfast.decoding.drafters import DraftModel, PromptLookup, Proposal
from normfast.decoding.packed_batch import PackedBatch
from normfast.hf import drafting

LARGE, SMALL = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("1.7B", "135M"))
NEW_TOKENS = 96
QUESTIONS = [
    "Why is the sky blue?",
    "How does a vaccine protect the body?",
    "What is the difference between a list and a tuple in Python?",
    "How should I prepare for a job interview?",
]
EDITS = [
    "Correct the spelling, and give only the corrected text.\n\nThe libary on Mill Street will "
    "close for repairs at the end of Febuary. While it is closed, readers can return there books "
    "to the box outside the town hall, and no fines will be charged. The childrens reading group "
    "will meet in the school on Saturday mornings. We expect to open again in the begining of May.",
    "Rename the variable `xs` to `prices`, and give only the code.\n\ndef summary(xs):\n    if not "
    "xs:\n        raise ValueError('there is nothing to summarise')\n    mean = sum(xs) / len(xs)\n"
    "    spread = max(xs) - min(xs)\n    return {'count': len(xs), 'mean': mean, 'spread': spread}",
    "Change Tuesday to Friday in this email, and give the whole email.\n\nDear team,\n\nOur review "
    "of the budget has moved to Tuesday at ten o'clock. Please send me your figures by the evening "
    "before, so that I can put them together. If you cannot come on Tuesday, let me know and we "
    "will find another time.\n\nThank you",
]
SAMPLING = {"do_sample": True, "temperature": 0.7, "top_p": 0.9}
LOOKUP = {"prompt_lookup_num_tokens": 10}


def encode(tokenizer: Any, texts: Sequence[str]) -> Any:
    tokenizer.padding_side = "left"
    chats = [[{"role": "user", "content": text}] for text in texts]
    return tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )


def spoiled(drafter: Any) -> Any:
    """Make a drafter do all its work, and then propose a token that no answer has."""
    propose = drafter.propose

    def wrong(self: Any, lines: Any) -> dict[int, Proposal]:
        return {row: x._replace(token=3) for row, x in propose(self, lines).items()}

    return mock.patch.object(drafter, "propose", wrong)


def speed(names: Sequence[str]) -> None:
    model, small = map(AutoModelForCausalLM.from_pretrained, (LARGE, SMALL))
    tokenizer, assisted = AutoTokenizer.from_pretrained(LARGE), {"assistant_model": small}
    ours = partial(normfast.generate, model)

    def never(drafter: Any, **arguments: Any) -> Any:
        with spoiled(drafter):
            return ours(**arguments)

    def quantized() -> dict[str, Any]:
        return {"int4": partial(ours, assistant_model=normfast.quantize(model, bits=4))}

    singles, seeded = [[x] for x in QUESTIONS], SAMPLING | {"seeds": [0]}
    helped = {"135M": partial(ours, **assisted)}
    workloads: dict[str, Any] = {
        "questions": (
            singles,
            {},
            lambda: helped | {"transformers": partial(model.generate, **assisted)},
        ),
        "sampled": (singles[:2], seeded, lambda: helped),
        "batch": ([QUESTIONS], {}, lambda: helped),
        "int4": (singles[:2], {}, quantized),
        "edits": ([[x] for x in EDITS], {}, lambda: {"lookup": partial(ours, **LOOKUP)}),
        "never": (
            singles[:2],
            {},
            lambda: {
                "135M": partial(never, DraftModel, **assisted),
                "lookup": partial(never, PromptLookup, **LOOKUP),
            },
        ),
    }
    ours(
        **encode(tokenizer, ["Hello"]), max_new_tokens=2, **assisted
    )  # reads the weights from disk
    for name in names or workloads:
        batches, options, drafted = workloads[name]
        entries = {"plain": ours} | drafted()
        seconds, tokens, same = (dict.fromkeys(entries, 0.0) for _ in range(3))
        for inputs in map(partial(encode, tokenizer), batches):
            for entry, generate in entries.items():
                start = time.perf_counter()
                ids = generate(**inputs, **options, max_new_tokens=NEW_TOKENS)
                seconds[entry] += time.perf_counter() - start
                tokens[entry] += ids.shape[1] - inputs["input_ids"].shape[1]
                if entry == "plain":
                    plain = ids
                same[entry] += torch.equal(ids, plain)
        rates = {entry: tokens[entry] / seconds[entry] for entry in entries}
        for entry, rate in rates.items():
            print(
                f"{name}, {entry}: {rate:.1f} steps/s, {rate / rates['plain']:.2f}×, "
                f"{same[entry]:.0f} of {len(batches)} calls with the plain tokens",
                flush=True,
            )


def tokens() -> None:
    """200 seeded rows in fp32, four at a time."""
    model = AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.float32)
    tokenizer, texts = AutoTokenizer.from_pretrained(SMALL), requests("train")
    kinds = {"lookup": LOOKUP, "int4": {"assistant_model": normfast.quantize(model, bits=4)}}
    differing, passes, edit = dict.fromkeys(kinds, 0), dict.fromkeys(kinds, 0), PackedBatch.edit
    steps, kind = 0, ""

    def counting(batch: PackedBatch, edits: Any, *, every_token: bool) -> Any:
        passes[kind] += every_token
        return edit(batch, edits, every_token=every_token)

    # The draft is priced low, so that it is used as much as it would be beside a larger model.
    cheap = mock.patch.object(drafting, "DraftModel", lambda a, b, _: DraftModel(a, b, 0.1))
    with cheap, mock.patch.object(PackedBatch, "edit", counting):
        for first in range(0, 200, 4):
            inputs = encode(tokenizer, [x["prompt"][-1]["content"] for x in texts[first:][:4]])
            options = SAMPLING | {"seeds": range(first, first + 4), "max_new_tokens": 32}
            plain = normfast.generate(model, **inputs, **options)
            steps += plain.shape[1] - inputs["input_ids"].shape[1] - 1
            for kind, extra in kinds.items():
                rows = zip(
                    normfast.generate(model, **inputs, **options, **extra), plain, strict=True
                )
                differing[kind] += sum(not torch.equal(*pair) for pair in rows)
    for kind in kinds:
        print(f"{kind}: {differing[kind]} of 200 rows differ, in {passes[kind]} passes for {steps}")


if __name__ == "__main__":
    speed(sys.argv[2:]) if sys.argv[1] == "speed" else tokens()
