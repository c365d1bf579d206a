"""Real trainers of TRL's, on tiny models."""

import datasets
import peft
import trl

from tests import tiny

LORA = {"task_type": "CAUSAL_LM", "r": 4, "target_modules": "all-linear"}


def likes_e(completions, **_):
    return tiny.likes_e(None, completions)


def trainer(model, folder, kind="GRPO", lora=None, reward=likes_e, **settings):
    """It has 3 prompts × 4 samples × 8 tokens in a step."""
    settings = {
        "max_steps": 2,
        "per_device_train_batch_size": 12,
        "num_generations": 4,
        "max_completion_length": 8,
        "learning_rate": 1e-2,
        "beta": 0.0,
        "bf16": False,
        "gradient_checkpointing": False,
    } | settings
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    return getattr(trl, f"{kind}Trainer")(
        model=model,
        reward_funcs=reward,
        args=getattr(trl, f"{kind}Config")(output_dir=folder, use_cpu=True, **quiet, **settings),
        train_dataset=datasets.Dataset.from_dict({"prompt": tiny.PROMPTS * 3}),
        processing_class=tiny.tokenizer(),
        peft_config=None if lora is None else peft.LoraConfig(**LORA | lora),
    )
