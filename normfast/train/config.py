"""The settings of `normfast.train`, with one class for each concern."""

import re
from collections.abc import Callable, Sequence
from dataclasses import is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from normfast.arguments import require_choice
from normfast.data.prompts import Prompts
from normfast.evaluation.config import EVAL_SAMPLES, Reporting, Sampling, SamplingOptions
from normfast.settings import MODEL, YES_OR_NO, Config, Flag, fields, setting
from normfast.shared_settings import A_PATH, FILES, MODEL_FLAG, Folder, ModelEnvironment
from normfast.train.tracking import Trackers

if TYPE_CHECKING:
    from normfast.rewards.function import RewardsLike

CLASSIFIER_KL_TARGET = 0.06
_BLOCK_RATE, _OTHER_RATES = 3e-4, {"lora": 1e-4, "all": 1e-5}

Callback = Callable[[dict[str, float]], object]


def top_blocks(trainable: str) -> int:
    """Return how many of the last blocks are trainable, or 0 if that is not a matter of blocks."""
    if match := re.fullmatch(r"last-([1-9]\d*)", str(trainable)):
        return int(match[1])
    if trainable not in ("last-block", "one-head", "lora", "all"):
        raise ValueError(
            "trainable must be 'last-block', 'one-head', 'lora', 'all', or such as 'last-4', "
            f"got {trainable!r}"
        )
    return int(trainable in ("last-block", "one-head"))


class Inputs(Config):
    title = "Model, prompts and reward"

    model: Any = setting(
        "A hub name, a folder, or a loaded model, which is trained in place.",
        default=MODEL,
        kw_only=False,
        flag=MODEL_FLAG,
    )
    prompts: Prompts | None = setting(
        "Strings, lists of messages, a file or a data set. By default the starter prompts.",
        default=None,
        flag=Flag(Path, help=f"A file in {FILES}. By default the starter prompts."),
    )
    eval_prompts: Prompts | None = setting(
        "The prompts of the evaluation. By default a fifth of `prompts` is held out, up to 128, if "
        "there are at least 20. The starter prompts have their own held-out set.",
        default=None,
        flag=A_PATH,
    )
    dev_prompts: Prompts | None = setting(
        "The prompts by which `keep_best` chooses. By default 64 of the training prompts.",
        default=None,
        flag=A_PATH,
    )
    prompt_column: str | None = setting(
        "The prompts' column, if it is not `prompt` or `text`.", default=None
    )
    reward: "RewardsLike" = setting(
        "\"norms\", a classifier's name or folder, a `ClassifierReward`, or any reward of TRL's: a "
        "reward model, or a function `reward(prompts=, completions=)`, async or not, that returns "
        'a number or None for each completion. "rewards.py:length" names a function in a file. A '
        "list of rewards, or a dict of them by name, is summed.",
        default="norms",
        flag=Flag(list[str], help="norms, a model's name or folder, or file.py:function."),
    )
    reward_weights: Sequence[float] | None = setting(
        "A weight for each of several rewards. By default all are 1.",
        default=None,
        flag=Flag(list[float]),
    )


class GrpoSettings(Config):
    """The names and meanings are those of TRL's `GRPOConfig`."""

    title = "GRPO"

    num_iterations: int = setting(
        "The updates that each step makes on its one batch of rollouts.", default=1, minimum=1
    )
    epsilon: float = setting(
        "The ratio to the policy that sampled is clipped to 1 - epsilon and 1 + epsilon_high.",
        default=0.2,
        minimum=0,
    )
    epsilon_high: float | None = setting(
        'By default `epsilon`. For "cispo" it is itself the highest ratio, by default 5.',
        default=None,
        minimum=0,
    )
    delta: float | None = setting(
        "The highest ratio that counts where the advantage is negative. By default there is none.",
        default=None,
        positive=True,
    )
    loss_type: str = setting(
        'How the losses are averaged: "dapo" over all tokens, "grpo" within each completion first, '
        'and "dr_grpo" over `max_new_tokens` for each. "cispo" is like "dapo", but clips the '
        "ratio as a weight, so that every token keeps a gradient.",
        default="dapo",
        choices=("dapo", "grpo", "dr_grpo", "cispo"),
    )
    scale_rewards: str | bool = setting(
        'Divide the advantages by the rewards\' standard deviation in each "group" (or True), in '
        'the "batch", or by "none" (or False).',
        default="group",
        choices=("group", "batch", "none", True, False),
        flag=Flag(
            str, help="group, batch or none: whose standard deviation divides the advantages."
        ),
    )
    importance_sampling_level: str = setting(
        'Take a ratio for each "token", or their geometric mean over each "sequence" (GSPO).',
        default="token",
        choices=("token", "sequence"),
    )
    mask_truncated_completions: bool = setting(
        "Leave out of the loss each completion that `max_new_tokens` cut off.",
        default=False,
        choices=YES_OR_NO,
    )
    use_bias_correction_kl: bool = setting(
        "Multiply each token's KL estimate by its ratio, so that its gradient is unbiased.",
        default=True,
        choices=YES_OR_NO,
    )

    @property
    def upper_epsilon(self) -> float:
        default = 5.0 if self.loss_type == "cispo" else self.epsilon
        return default if self.epsilon_high is None else self.epsilon_high


_GRPO_ONLY = [x.name for x in fields(GrpoSettings)][3:]  # "rloo" also iterates and clips


class Settings(GrpoSettings, Sampling):
    """These decide a run's weights, so a run resumes only with all of them unchanged. A checkpoint
    that lacks one is taken to have its default.
    """

    title = "Optimization"

    objective: Any = setting(
        '"rloo" is REINFORCE with a leave-one-out baseline, "grpo" is as in TRL, and "peng" is the '
        "loss of Peng et al. It may also be your own `Objective`.",
        default="rloo",
        flag=Flag(str, help="rloo, grpo or peng."),
    )
    trainable: str = setting(
        'The trainable parameters: "last-block"; "one-head", that block\'s first attention head; '
        '"last-N", as in "last-4"; "lora", an adapter on every linear layer; or "all".',
        default="last-block",
    )
    lora_rank: int = setting(
        "The rank of a new adapter. A model that has an adapter trains its own.",
        default=16,
        minimum=1,
    )
    precision: str = setting(
        '"fp32", or "bf16" or "fp16" to run the model in that dtype with fp32 master weights.',
        default="fp32",
        choices=("fp32", "bf16", "fp16"),
    )
    prompts_per_step: int = setting(
        "The prompts in each update, over all the processes.", default=16, minimum=1
    )
    fixed_prompts: bool = setting(
        "Use the first update's prompts in every update, as Peng et al. do.",
        default=False,
        choices=YES_OR_NO,
    )
    samples_per_prompt: int = setting(
        'The completions of each prompt. "rloo" and "grpo" need at least 2.', default=4, minimum=1
    )
    kl_weight: float = setting(
        'The KL coefficient. For "rloo" it is the reward lost for each nat of KL from the start, '
        'and for "grpo" it is TRL\'s `beta`.',
        default=0.05,
        minimum=0,
    )
    kl_target: float | None = setting(
        "The KL per token above which the KL coefficient rises. 0 keeps it fixed. By "
        f"default {CLASSIFIER_KL_TARGET} with a classifier, and 0 with a function.",
        default=None,
        minimum=0,
    )
    learning_rate: float | None = setting(
        "Adam's peak rate, which holds from step 10 to step 20. By default 3e-4 over the number "
        'of trainable blocks, 1e-4 for "lora" and 1e-5 for "all".',
        default=None,
        positive=True,
    )
    hold_length: bool = setting(
        'Correct the advantages so that shorter text gains nothing. For "grpo" this also needs '
        "`hold_guards`.",
        default=True,
        choices=YES_OR_NO,
    )
    hold_guards: bool | None = setting(
        "Correct the advantages so that less relevant or less fluent text, stock "
        "wordings and refusals of harmless requests gain nothing. By default on with a classifier, "
        "and off with a function.",
        default=None,
        choices=YES_OR_NO,
    )
    phrase_penalty: float = setting(
        "A penalty for stock phrases. A token's advantage falls by this times the squared share of "
        "the other prompts' completions that have the trigram that it ends.",
        default=0.0,
        minimum=0,
    )
    rho: float = setting('For "peng", the weight of the penalty.', default=1.0, minimum=0)
    keep_best: bool = setting(
        "Evaluate each checkpoint on `dev_prompts`, and end with the one that has the highest "
        "reward among those whose guards hold.",
        default=False,
        choices=YES_OR_NO,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        top_blocks(self.trainable)
        if isinstance(objective := self.objective, str):
            require_choice("objective", objective, ("rloo", "grpo", "peng"))
        elif isinstance(objective, type) or not callable(getattr(objective, "loss", None)):
            raise TypeError(
                "objective must be a name, or an object with a method loss(rollouts, logprobs), "
                f"got {objective!r}"
            )
        if objective in ("rloo", "grpo") and self.samples_per_prompt < 2:
            raise ValueError(
                f"samples_per_prompt must be at least 2 with objective={objective!r}, "
                "which compares each sample with its prompt's others"
            )
        for name in _GRPO_ONLY if objective != "grpo" else ():
            if getattr(self, name) != getattr(GrpoSettings, name):
                raise ValueError(f"{name} is a setting of objective='grpo'")

    def record(self) -> dict[str, Any]:
        """An objective of the user's is known by its class, and by its fields if a dataclass."""
        objective: Any = self.objective
        if not isinstance(objective, str):
            objective = repr(objective) if is_dataclass(objective) else type(objective).__name__
        return super().record() | {"objective": objective}

    @property
    def peak_learning_rate(self) -> float:
        """The learning rate.

        Its default falls as more weights are trained, since Adam moves each.
        """
        blocks = top_blocks(self.trainable)
        return self.learning_rate or (
            _BLOCK_RATE / blocks if blocks else _OTHER_RATES[self.trainable]
        )


class Memory(Config):
    """These trade time for memory. They change no result, so a run may resume with other values."""

    title = "Memory"

    micro_batch_size: int | None = setting(
        "The completions in each backward pass. By default all that a process has or, on a CPU "
        "without `fsdp`, those of as many prompts as make a few hundred tokens.",
        default=None,
        minimum=1,
    )
    gradient_checkpointing: bool = setting(
        "Run each block again in the backward pass, in place of keeping its activations.",
        default=False,
        choices=YES_OR_NO,
    )
    fsdp: bool = setting(
        "Shard the blocks' weights and their optimizer state among the processes.",
        default=False,
        choices=YES_OR_NO,
    )

    def copies(self, settings: Settings) -> bool:
        """Whether a copy of the model is trained on the device, while the model stays put."""
        return self.fsdp or settings.precision != "fp32"


class Run(Config):
    title = "Length and output"

    steps: int = setting(
        "The number of steps in all. Each samples a batch of rollouts.", default=60, minimum=1
    )
    eval_samples: int = setting(
        "The completions of each held-out prompt, from each model. 0 skips the evaluation.",
        default=EVAL_SAMPLES,
        minimum=0,
    )
    output_dir: Folder | None = setting(
        "A folder that holds no other run. By default a new one under `runs/`.",
        default=None,
        flag=A_PATH,
    )
    checkpoint_every: int = setting(
        "The steps between checkpoints. Ctrl-C or an error also writes one.", default=10, minimum=1
    )
    resume: bool = setting(
        "Continue the run in `output_dir`, to the weights that it would have reached unbroken.",
        default=False,
    )
    report_to: Trackers | None = setting(
        'Trackers of accelerate, such as "tensorboard", which logs under `output_dir`, or "all" '
        'or "none".',
        default=None,
        flag=Flag(list[str]),
    )
    callback: Callback | None = setting(
        "A function that is given each step's metrics, in the main process.",
        default=None,
        flag=None,
    )


class TrainConfig(ModelEnvironment, Reporting, Run, Memory, SamplingOptions, Settings, Inputs):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.resume and self.output_dir is None:
            raise ValueError("resume=True needs the output_dir of the run to continue")
        if self.callback is not None and not callable(self.callback):
            raise TypeError(f"callback must be a function, got {self.callback!r}")
        if self.dev_prompts is not None and not self.keep_best:
            raise ValueError("dev_prompts are for keep_best=True")
