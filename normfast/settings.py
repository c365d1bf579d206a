"""What decides a run's weights, and the defaults that `train` and its command share."""

import re
from dataclasses import dataclass

from normfast.arguments import require_choice, require_integer, require_number


def top_blocks(trainable: str) -> int:
    """How many of the last blocks learn, or 0 if it is not a matter of blocks."""
    if match := re.fullmatch(r"last-([1-9]\d*)", str(trainable)):
        return int(match[1])
    if trainable not in ("last-block", "one-head", "lora", "all"):
        raise ValueError(
            "trainable must be 'last-block', 'one-head', 'lora', 'all', or such as 'last-4', "
            f"got {trainable!r}"
        )
    return int(trainable in ("last-block", "one-head"))


def default_learning_rate(trainable: str) -> float:
    """Adam moves every weight by about the rate, so the more that learn, the lower it is."""
    blocks = top_blocks(trainable)
    return Settings.learning_rate / blocks if blocks else {"lora": 1e-4, "all": 1e-5}[trainable]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`train` documents each field. A run resumes only with all of them unchanged."""

    objective: str = "rloo"
    trainable: str = "last-block"
    lora_rank: int = 16
    precision: str = "fp32"
    prompts_per_step: int = 16
    fixed_prompts: bool = False
    samples_per_prompt: int = 4
    max_new_tokens: int = 60
    stop: str | None = "sentence"
    sentences: int = 1
    temperature: float = 1.0
    kl_weight: float = 0.05
    kl_target: float = 0.0
    learning_rate: float = 3e-4
    hold_length: bool = True
    rho: float = 1.0
    keep_best: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        require_choice("objective", self.objective, ("rloo", "peng"))
        top_blocks(self.trainable)
        require_choice("precision", self.precision, ("fp32", "bf16", "fp16"))
        require_choice("stop", self.stop, ("sentence", None))
        for name in ("hold_length", "fixed_prompts", "keep_best"):
            require_choice(name, getattr(self, name), (True, False))
        for name in ("prompts_per_step", "samples_per_prompt", "max_new_tokens", "sentences"):
            require_integer(name, getattr(self, name), 1)
        for name in ("kl_weight", "kl_target", "rho"):
            require_number(name, getattr(self, name))
        for name in ("temperature", "learning_rate"):
            require_number(name, getattr(self, name), positive=True)
        require_integer("lora_rank", self.lora_rank, 1)
        require_integer("seed", self.seed, 0)
        if self.sentences > 1 and self.stop is None:
            raise ValueError(f"sentences={self.sentences} needs stop='sentence'")
        if self.objective == "rloo" and self.samples_per_prompt < 2:
            raise ValueError(
                "samples_per_prompt must be at least 2 with objective='rloo', "
                "which compares each sample with its prompt's others"
            )
        for name, value in vars(self).items():  # numpy's scalars are not JSON
            object.__setattr__(self, name, value.item() if hasattr(value, "item") else value)


@dataclass(frozen=True, kw_only=True)
class Memory:
    """Ways to trade time for memory. They change no result, so a run may resume with others."""

    micro_batch_size: int | None = None
    gradient_checkpointing: bool = False
    fsdp: bool = False

    def __post_init__(self) -> None:
        if self.micro_batch_size is not None:
            require_integer("micro_batch_size", self.micro_batch_size, 1)
        for name in ("gradient_checkpointing", "fsdp"):
            require_choice(name, getattr(self, name), (True, False))

    def copies(self, settings: Settings) -> bool:
        """Whether a copy of the model is trained on the device, while the model stays put."""
        return self.fsdp or settings.precision != "fp32"


STEPS = 60
CLASSIFIER_KL_TARGET = 0.06
EVAL_SAMPLES = 4
CHECKPOINT_EVERY = 10
BENCH_MODEL, BENCH_ROUNDS = "openai-community/gpt2", 5
MODEL = "distilbert/distilgpt2"
