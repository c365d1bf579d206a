"""RLOO steps in a process of their own, so that its peak memory is theirs.

    python bench/rloo_step.py normfast|trl last-block|lora|all

Both train the same weights of distilgpt2 in fp32, on 16 prompts × 4 samples × 40 tokens, with one
reward function. A step is timed from one call of that function to the next, so nothing is left out.
"""

import json
import re
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from normfast.data.prompts import STARTER_TRAIN, load_prompts

POLICY = "distilbert/distilgpt2"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PROMPTS, SAMPLES, TOKENS, KL_WEIGHT, RATE, RANK = 16, 4, 40, 0.05, 1e-5, 16
STEPS = 5  # four intervals, of which the first is a warm-up


class Sentiment:
    def __init__(self) -> None:
        self.__name__ = "sst2"
        self.model = AutoModelForSequenceClassification.from_pretrained(SST2).eval()
        self.tokenizer = AutoTokenizer.from_pretrained(SST2)
        self.calls: list[dict[str, float]] = []

    @torch.no_grad()
    def __call__(self, completions: list[str], completion_ids: list[Any], **_: Any) -> list[float]:
        start = time.perf_counter()
        inputs = self.tokenizer(completions, padding=True, return_tensors="pt")
        scores = self.model(**inputs).logits.softmax(-1)[:, 1].tolist()
        tokens = sum(map(len, completion_ids))
        self.calls.append({"at": start, "took": time.perf_counter() - start, "tokens": tokens})
        return list(scores)


def run_normfast(reward: Sentiment, trainable: str, folder: str) -> None:
    import normfast

    normfast.train(
        POLICY,
        reward=reward,
        trainable=trainable,
        lora_rank=RANK,
        steps=STEPS,
        prompts_per_step=PROMPTS,
        samples_per_prompt=SAMPLES,
        max_new_tokens=TOKENS,
        stop=None,
        kl_weight=KL_WEIGHT,
        learning_rate=RATE,
        eval_samples=0,
        output_dir=folder,
        progress=False,
    )


def run_trl(reward: Sentiment, trainable: str, folder: str) -> None:
    from datasets import Dataset
    from peft import LoraConfig
    from trl import RLOOConfig, RLOOTrainer

    model = AutoModelForCausalLM.from_pretrained(POLICY, dtype=torch.float32)
    if trainable == "last-block":
        model.requires_grad_(False).transformer.h[-1].requires_grad_(True)
    lora = LoraConfig(
        task_type="CAUSAL_LM",
        r=RANK,
        lora_alpha=2 * RANK,
        target_modules="all-linear",
        fan_in_fan_out=True,
    )
    tokenizer = AutoTokenizer.from_pretrained(POLICY, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    config = RLOOConfig(
        output_dir=folder,
        max_steps=STEPS,
        per_device_train_batch_size=PROMPTS * SAMPLES,
        num_generations=SAMPLES,
        max_completion_length=TOKENS,
        beta=KL_WEIGHT,
        learning_rate=RATE,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,  # both of these make it faster
        disable_dropout=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    RLOOTrainer(
        model=model,
        reward_funcs=reward,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": list(map(str, load_prompts(STARTER_TRAIN)))}),
        processing_class=tokenizer,
        peft_config=lora if trainable == "lora" else None,
    ).train()


def peak_megabytes() -> float:
    """Not getrusage's figure, which a child inherits from a larger parent."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


if __name__ == "__main__":
    sentiment = Sentiment()
    with tempfile.TemporaryDirectory() as scratch:
        {"normfast": run_normfast, "trl": run_trl}[sys.argv[1]](sentiment, sys.argv[2], scratch)
    calls = sentiment.calls[1:]
    figures = {
        "steps": [b["at"] - a["at"] for a, b in pairwise(calls)],
        "reward": [call["took"] for call in calls],
        "tokens": [call["tokens"] for call in calls],
        "megabytes": peak_megabytes(),
    }
    print(json.dumps(figures))
