"""How far normfast's GRPO gradient is from TRL's, given the same samples and rewards.

    python bench/grpo_gradients.py

The model, the adapter and the batch are those of grpo.py. The tests cover more settings, and later
updates on a batch, on a tiny model.
"""

import copy
import tempfile
from typing import Any

import torch
from datasets import Dataset
from grpo import CHATS, MODEL, RANK, SAMPLES, TOKENS, chats, trl_config
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOTrainer

from normfast.data.prompts import Prompt
from normfast.evaluation.instruments import Instruments
from normfast.models.adapters import add_lora
from normfast.rewards.function import Rewards
from normfast.train.config import Settings
from normfast.train.policy import borrow
from normfast.train.rollouts import Rollouts
from normfast.train.trainer import Trainer


def characters(completions: list[Any], **_: Any) -> list[float]:
    return [float(len(chat[-1]["content"].strip())) for chat in completions]


def gradient(model: Any) -> Tensor:
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]).double()


def ours(model: Any, tokenizer: Any, loss_type: str) -> tuple[Tensor, Rollouts]:
    settings = Settings(
        objective="grpo",
        loss_type=loss_type,
        kl_weight=0,
        trainable="lora",
        prompts_per_step=CHATS,
        samples_per_prompt=SAMPLES,
        max_new_tokens=TOKENS,
        stop=None,
    )
    prompts = [Prompt.of(row["prompt"]) for row in chats()]
    with borrow(model, tokenizer, settings) as policy:
        trainer = Trainer(policy, Rewards(characters), prompts, settings, Instruments())
        batch, _ = trainer.collect()
        norm = trainer.differentiate(batch, batch.rollouts.logprobs)
        clipped = gradient(model)
    return clipped * (norm / clipped.norm()), batch.rollouts


def theirs(model: Any, tokenizer: Any, loss_type: str, rollouts: Rollouts) -> Tensor:
    rows = [{"prompt": list(Prompt.of(x).messages)} for x in rollouts.prompts]
    ids = list(map(torch.tensor, rollouts.completion_ids))
    new = pad_sequence(ids, batch_first=True, padding_value=tokenizer.pad_token_id)
    with tempfile.TemporaryDirectory() as folder:
        trainer = GRPOTrainer(
            model=model,
            reward_funcs=characters,
            args=trl_config(folder, loss_type=loss_type),
            train_dataset=Dataset.from_list(rows),
            processing_class=tokenizer,
        )
    model.train().generate = lambda input_ids, **_: torch.cat([input_ids, new], 1)
    trainer.current_gradient_accumulation_steps = 1
    trainer.compute_loss(model, trainer._generate_and_score_completions(rows)).backward()
    return gradient(model)


if __name__ == "__main__":
    start = add_lora(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), RANK, 0)
    torch.manual_seed(0)
    for name, parameter in start.named_parameters():
        if "lora_B" in name:  # at zero, it would leave A with no gradient
            torch.nn.init.normal_(parameter, std=1e-3)
    shared = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    for kind in ("dapo", "grpo", "dr_grpo", "cispo"):
        found, samples = ours(copy.deepcopy(start), shared, kind)
        expected = theirs(copy.deepcopy(start), shared, kind, samples)
        error = (found - expected).norm() / expected.norm()
        print(f"{kind}: {error:.1e} of a norm of {expected.norm():.3g}", flush=True)
