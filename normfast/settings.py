"""What decides a run's weights, and the defaults that `train` and its command share."""

from dataclasses import dataclass

from normfast.arguments import require_choice, require_integer, require_number


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`train` documents each field. A run resumes only with all of them unchanged."""

    objective: str = "rloo"
    trainable: str = "last-block"
    prompts_per_step: int = 16
    fixed_prompts: bool = False
    samples_per_prompt: int = 4
    max_new_tokens: int = 60
    stop: str | None = "sentence"
    temperature: float = 1.0
    kl_weight: float = 0.05
    kl_target: float = 0.0
    learning_rate: float = 3e-4
    hold_length: bool = True
    rho: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        require_choice("objective", self.objective, ("rloo", "peng"))
        require_choice("trainable", self.trainable, ("last-block", "one-head"))
        require_choice("stop", self.stop, ("sentence", None))
        for name in ("hold_length", "fixed_prompts"):
            require_choice(name, getattr(self, name), (True, False))
        for name in ("prompts_per_step", "samples_per_prompt", "max_new_tokens"):
            require_integer(name, getattr(self, name), 1)
        for name in ("kl_weight", "kl_target", "rho"):
            require_number(name, getattr(self, name))
        for name in ("temperature", "learning_rate"):
            require_number(name, getattr(self, name), positive=True)
        require_integer("seed", self.seed, 0)
        if self.objective == "rloo" and self.samples_per_prompt < 2:
            raise ValueError(
                "samples_per_prompt must be at least 2 with objective='rloo', "
                "which compares each sample with its prompt's others"
            )
        for name, value in vars(self).items():  # numpy's scalars are not JSON
            object.__setattr__(self, name, value.item() if hasattr(value, "item") else value)


STEPS = 60
CLASSIFIER_KL_TARGET = 0.06
EVAL_SAMPLES = 4
CHECKPOINT_EVERY = 10
MODEL = "distilbert/distilgpt2"
