"""GRPO under TRL, under TRL with `patch`, and under normfast, each in a process of its own.

    python bench/grpo.py [STEPS]

All train a LoRA of rank 16 on every linear layer of SmolLM2-135M-Instruct in fp32, on 4 chats ×
8 samples × 32 tokens, with no KL term. Time is counted between calls of the reward, so nothing is
left out. docs/benchmarks.md has the results.
"""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import pairwise
from statistics import fmean, median
from typing import Any

import torch
from rloo_step import peak_megabytes
from transformers import AutoModelForCausalLM, AutoTokenizer

import normfast
from normfast.data.written_tables import requests

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS, SAMPLES, TOKENS, RANK, RATE = 4, 8, 32, 16, 2e-3
STEPS, PATCHED_STEPS, WINDOW = 12, 5, 2


class Reached(Exception):
    """Ends a run whose mean reward over the last steps has reached its goal, or that is over."""


class Reward:
    """The number of commas in an answer, which rises far above its noise within ten steps."""

    def __init__(self, steps: int, goal: float) -> None:
        self.__name__, self._steps, self._goal = "commas", steps, goal
        self.calls: list[dict[str, float]] = []
        self.rollouts: list[float] = []  # the seconds of each of TRL's calls of `generate`

    def __call__(self, completions: list[Any], completion_ids: list[Any], **_: Any) -> list[float]:
        scores = [float(chat[-1]["content"].count(",")) for chat in completions]
        tokens = sum(map(len, completion_ids))
        self.calls.append({"at": time.perf_counter(), "reward": fmean(scores), "tokens": tokens})
        is_reached = len(self.calls) >= WINDOW and final_reward(self.calls) >= self._goal
        if is_reached or len(self.calls) == self._steps:
            raise Reached
        return scores


def final_reward(calls: list[dict[str, float]]) -> float:
    return fmean(call["reward"] for call in calls[-WINDOW:])


def chats() -> list[dict[str, Any]]:
    return [{"prompt": row["prompt"]} for row in requests("train")]


def run_normfast(reward: Reward, steps: int, seed: int, folder: str) -> None:
    normfast.train(
        MODEL,
        prompts=chats(),
        reward=reward,
        objective="grpo",
        kl_weight=0,
        trainable="lora",
        lora_rank=RANK,
        steps=steps,
        prompts_per_step=CHATS,
        samples_per_prompt=SAMPLES,
        max_new_tokens=TOKENS,
        stop=None,
        learning_rate=RATE,
        seed=seed,
        eval_samples=0,
        output_dir=folder,
        progress=False,
    )


def trl_config(folder: str, **settings: Any) -> Any:
    from trl import GRPOConfig

    return GRPOConfig(
        output_dir=folder,
        per_device_train_batch_size=CHATS * SAMPLES,
        num_generations=SAMPLES,
        max_completion_length=TOKENS,
        learning_rate=RATE,
        use_cpu=True,
        beta=0,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )


def run_trl(reward: Reward, steps: int, seed: int, folder: str, patched: bool) -> None:
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOTrainer

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    trainer = GRPOTrainer(
        model=normfast.patch(model) if patched else model,
        reward_funcs=reward,
        args=trl_config(folder, max_steps=steps, seed=seed),
        train_dataset=Dataset.from_list(chats()),
        processing_class=AutoTokenizer.from_pretrained(MODEL, padding_side="left"),
        peft_config=LoraConfig(
            task_type="CAUSAL_LM", r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"
        ),
    )
    generate = trainer.model.generate

    def timed(**arguments: Any) -> Any:
        start = time.perf_counter()
        ids = generate(**arguments)
        reward.rollouts.append(time.perf_counter() - start)
        return ids

    trainer.model.generate = timed
    trainer.train()


def run_here(entry: str, steps: int, seed: int, goal: float) -> None:
    reward = Reward(steps, goal)
    with tempfile.TemporaryDirectory() as folder, suppress(Reached):
        if entry == "normfast":
            run_normfast(reward, steps, seed, folder)
        else:
            run_trl(reward, steps, seed, folder, patched=entry == "patched")
    found = {"calls": reward.calls, "rollouts": reward.rollouts, "megabytes": peak_megabytes()}
    print(json.dumps(found))


def run(entry: str, steps: int, seed: int, goal: float = float("inf")) -> float:
    """Print a run's figures, and return its final reward."""
    command = [sys.executable, __file__, entry, *map(str, (steps, seed, goal))]
    output = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
    calls, rollouts, megabytes = json.loads(output.splitlines()[-1]).values()
    times = [b["at"] - a["at"] for a, b in pairwise(calls)]
    print(
        f"seed {seed}, {entry}: {sum(times):.0f} s for the rewards",
        *(f"{call['reward']:.2f}" for call in calls),
        "\n  steps of",
        *(f"{x:.1f}" for x in times),
        f"s for {fmean(x['tokens'] for x in calls):.0f} tokens, in {megabytes:.0f} MB",
        f"with rollouts of {median(rollouts[1:]):.1f} s" if rollouts else "",
        flush=True,
    )
    return final_reward(calls)


if __name__ == "__main__":
    if len(sys.argv) > 2:
        run_here(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]))
    else:
        count = int(sys.argv[1]) if sys.argv[1:] else STEPS
        for seed in range(3):
            reached = run("trl", count, seed)
            if seed == 0:
                run("patched", PATCHED_STEPS, seed)
            run("normfast", 3 * count, seed, reached)
