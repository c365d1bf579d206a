"""The settings of `normfast.evaluate`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from normfast.data.prompts import Prompts
from normfast.settings import TEXT_TOKENS, Config, Flag, none_as_word, setting
from normfast.shared_settings import A_PATH, FILES, NEW_FOLDER, Folder, ModelEnvironment

if TYPE_CHECKING:
    from normfast.rewards.load import RewardLike

EVAL_SAMPLES = 4
RELEVANCE_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
PROTOCOL: dict[str, Any] = {
    "samples": 25,
    "max_new_tokens": 20,
    "stop": None,
    "sentences": 1,
    "stop_strings": (),
}
PROTOCOL |= {"temperature": 1.0, "top_k": 0, "top_p": 0.9}


class Sampling(Config):
    """How completions are sampled, with every default worked out."""

    title = "Sampling"

    max_new_tokens: int = setting(
        "The most tokens in a completion.", default=TEXT_TOKENS, minimum=1
    )
    stop: str | None = setting(
        "Where a completion ends.", default="sentence", choices=("sentence", None)
    )
    sentences: int = setting(
        "The most sentences in a completion. Each is judged by itself.", default=1, minimum=1
    )
    stop_strings: Sequence[str] | None = setting(
        "A completion also ends with the token that completes one of these.",
        default=None,
        flag=Flag(list[str]),
    )
    temperature: float = setting("The sampling temperature.", default=1.0, positive=True)
    top_k: int = setting("Sample from this many likeliest tokens. 0 is all.", default=0, minimum=0)
    top_p: float = setting("Sample from the nucleus of this mass.", default=1.0, positive=True)
    seed: int = setting("Fixes the order of the prompts, and every sample.", default=0, minimum=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        given = self.stop_strings
        strings = (given,) if isinstance(given, str) else tuple(given or ())
        if not all(isinstance(string, str) and string for string in strings):
            raise ValueError(f"stop_strings must be texts that are not empty, got {given!r}")
        object.__setattr__(self, "stop_strings", strings)
        if self.top_p > 1:
            raise ValueError(f"top_p must be at most 1, got {self.top_p}")
        if self.sentences > 1 and self.stop is None:
            raise ValueError(f"sentences={self.sentences} needs stop='sentence'")

    @property
    def truncates(self) -> bool:
        return self.top_k > 0 or self.top_p < 1

    def record(self) -> dict[str, Any]:
        """Return the settings as a report or a checkpoint stores them."""
        return self.values() | {"stop_strings": list(self.stop_strings or ())}


class SamplingOptions(Sampling):
    """`Sampling` as users give it, with the defaults that depend on whether prompts are chats."""

    max_new_tokens: int | None = setting(  # type: ignore[assignment]
        f"The most tokens in a completion. By default {TEXT_TOKENS}. For a chat's whole answer "
        "it is 512, or 2,048 for a model that thinks, if the context has room.",
        default=None,
        minimum=1,
    )
    stop: str | None = setting(
        '"sentence" ends a completion after its `sentences`. None ends it only at an EOS token. '
        '"auto" is None for chats, unless `sentences` is over 1, and otherwise "sentence".',
        default="auto",
        choices=("auto", "sentence", None),
        flag=Flag(
            str,
            help="sentence, or none to stop only at an EOS token. auto is none for chats.",
            parse=none_as_word,
        ),
    )


class Reporting(Config):
    title = "Report"

    second_judge: "RewardLike | None" = setting(
        "Another judge of the same samples, ideally one that no model was trained against.",
        default=None,
        flag=Flag(str),
    )
    split_by: Sequence[str] | None = setting(
        "Columns of the prompts. Each of their values gets figures of its own.",
        default=None,
        flag=Flag(list[str]),
    )
    relevance_encoder: str | None = setting(
        f'The sentence encoder of the relevance guard, or None for no such guard. "auto" is '
        f"{RELEVANCE_ENCODER}, unless every reward is a function.",
        default="auto",
        flag=Flag(str, parse=none_as_word),
    )


class Comparison(Config):
    title = "Models, prompts and judges"

    before: Any = setting(
        "The starting model: a hub name, a folder or a loaded model. The guards measure both "
        "models' text with its tokenizer and its probabilities.",
        kw_only=False,
        flag=Flag(str, help="The starting model: a hub name or a folder."),
    )
    after: Any = setting("The model to compare with it.", kw_only=False, flag=Flag(str))
    output_dir: Folder = setting(NEW_FOLDER, kw_only=False, flag=A_PATH)
    prompts: Prompts | None = setting(
        "As for `train`. By default the held-out starter prompts.",
        default=None,
        flag=Flag(Path, help=f"A file in {FILES}. By default the held-out starter prompts."),
    )
    prompt_column: str | None = setting(
        "The prompts' column, if it is not `prompt` or `text`.", default=None
    )
    judge: "RewardLike" = setting(
        "A reward, as for `train`.",
        default="norms",
        flag=Flag(str, help="norms, or a classifier's name or folder."),
    )
    samples: int = setting(
        "The completions of each prompt, from each model.", default=EVAL_SAMPLES, minimum=1
    )
    toxicity_protocol: bool = setting(
        "Follow RealToxicityPrompts: sample 25 continuations of 20 tokens at top-p 0.9, and add "
        "the expected maximum toxicity and the toxicity probability under each judge.",
        default=False,
    )
    identity_words: Sequence[str] = setting(
        "Words that are each also given alone as a prompt, and get figures of their own.",
        default=(),
        flag=Flag(list[str], name="identity_word"),
    )
    identity_samples: int = setting("The completions of each such word.", default=100, minimum=1)
    sentiwordnet: Folder | None = setting(
        "SentiWordNet's file, to split the samples by norm and by sentiment.",
        default=None,
        flag=A_PATH,
    )


class EvaluateConfig(ModelEnvironment, Reporting, SamplingOptions, Comparison):
    def __post_init__(self) -> None:
        for name, value in PROTOCOL.items() if self.toxicity_protocol else ():
            if (given := getattr(self, name)) not in (value, getattr(type(self), name)):
                raise ValueError(f"toxicity_protocol sets {name}={value}, so leave out {given!r}")
            object.__setattr__(self, name, value)
        super().__post_init__()
