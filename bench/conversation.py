"""A chat that reuses its KV cache, and a frozen model under many calls.

    python bench/conversation.py turns
    python bench/conversation.py threads

docs/benchmarks.md has the results.
"""

import copy
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any

import torch
from sizing import resident
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import normfast
from normfast.data.prompts import starter_prompts

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HISTORY, NEW_TOKENS, ROUNDS = 1200, 48, 3
QUESTIONS = [
    "Which of these notes are about money?",
    "What would you advise the first of those people to do?",
    "Now tell it as a short story.",
    "What is the moral of that story?",
]
CALLS, THREADS, BUDGET = 1000, 4, 32 << 20


def notes(tokenizer: Any, tokens: int) -> str:
    return str(tokenizer.decode(tokenizer("\n".join(starter_prompts())).input_ids[:tokens]))


def converse(model: Any, tokenizer: Any, cache: Any) -> tuple[list[int], float]:
    """Return the chat's tokens, and the seconds of all its turns but the first."""
    messages, seconds = [{"role": "system", "content": notes(tokenizer, HISTORY)}], []
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        start = time.perf_counter()
        ids = model.generate(**inputs, past_key_values=cache, max_new_tokens=NEW_TOKENS)[0]
        seconds.append(time.perf_counter() - start)
        answer = tokenizer.decode(ids[inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": answer})
    return ids.tolist(), sum(seconds[1:])


def turns(model: Any, tokenizer: Any) -> None:
    ways = {
        "transformers, with its cache": lambda: (normfast.unpatch(model), DynamicCache()),
        "a passed cache": lambda: (normfast.patch(model), DynamicCache()),
        "frozen, with none": lambda: (normfast.patch(model, frozen=True), None),
    }
    results: dict[str, list[tuple[list[int], float]]] = {name: [] for name in ways}
    for _ in range(ROUNDS):
        for name, prepare in ways.items():
            patched, cache = prepare()
            results[name].append(converse(patched, tokenizer, cache))
    peer = next(iter(results.values()))
    for name, rounds in results.items():
        ratio = median(theirs[1] / ours[1] for theirs, ours in zip(peer, rounds, strict=True))
        same = all(ids == peer[0][0] for ids, _ in rounds)
        print(f"{name}: {median(x for _, x in rounds):.2f} s, {ratio:.2f}×, same tokens: {same}")


def threads(model: Any, tokenizer: Any) -> None:
    """Different prompts, which begin with one of a few system prompts."""
    rng, texts = random.Random(0), starter_prompts()
    systems = [" ".join(rng.sample(texts, 2)) for _ in range(8)]
    prompts = [
        tokenizer(f"{rng.choice(systems)} {i}. {rng.choice(texts)}", return_tensors="pt")
        for i in range(CALLS)
    ]
    plain = normfast.patch(copy.deepcopy(model))
    frozen = normfast.patch(model, frozen=True, cache_bytes=BUDGET)
    kept, memory = frozen.generate.frozen.prefixes(model), []

    def answer(inputs: Any) -> list[int]:
        ids: list[int] = frozen.generate(**inputs, max_new_tokens=3)[0].tolist()
        memory.append((kept.nbytes, resident("VmRSS")))
        return ids

    torch.set_num_threads(1)
    with ThreadPoolExecutor(THREADS) as pool:
        answers = list(pool.map(answer, prompts))
    expected = []
    for first in range(0, CALLS, 50):
        rows = {"input_ids": [x.input_ids[0] for x in prompts[first : first + 50]]}
        batch = tokenizer.pad(rows, padding_side="left", return_tensors="pt")
        expected += plain.generate(**batch, max_new_tokens=3)[:, batch.input_ids.shape[1] :]
    new = (ids[x.input_ids.shape[1] :] for ids, x in zip(answers, prompts, strict=True))
    same = sum(a == b.tolist()[: len(a)] for a, b in zip(new, expected, strict=True))
    print(f"{same} of {CALLS} answers are those of a model that is not frozen")
    print(f"at most {max(x for x, _ in memory) / BUDGET:.1%} of the budget was kept")
    early, late = (max(x for _, x in part) for part in (memory[:200], memory[200:]))
    print(f"the process grew by {(late - early) >> 20} MiB after the first 200 calls")


if __name__ == "__main__":
    loaded = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    {"turns": turns, "threads": threads}[sys.argv[1]](loaded, AutoTokenizer.from_pretrained(MODEL))
