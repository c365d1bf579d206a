"""The settings of `normfast.summarize`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from normfast.critics.defaults import NLI_MODEL
from normfast.data.prompts import Prompts
from normfast.settings import Config, Flag, none_as_word, setting
from normfast.shared_settings import A_PATH, FILES, Folder, ModelEnvironment

if TYPE_CHECKING:
    from normfast.rewards.classifier import ClassifierReward

SUMMARISER = "facebook/bart-large-cnn"


class Summarising(Config):
    title = "Summarising"

    documents: Prompts = setting(
        "A list of strings, or a table with a document in each row.",
        kw_only=False,
        flag=Flag(Path, help=f"Or a table with a document in each row: {FILES}.", default=None),
    )
    model: Any = setting(
        "An encoder-decoder: a hub name, a folder or a loaded model.",
        default=SUMMARISER,
        flag=Flag(str, help="An encoder-decoder: a hub name or a folder."),
    )
    text_column: str | None = setting("The documents' column, if it is not `text`.", default=None)
    flow: "Folder | ClassifierReward | None" = setting(
        "The folder of a trained flow critic. By default that critic is left out.",
        default=None,
        flag=A_PATH,
    )
    nli_model: str | None = setting(
        "The entailment critic. None leaves it out.",
        default=NLI_MODEL,
        flag=Flag(str, parse=none_as_word),
    )
    flow_weight: float = setting("The weight of the flow critic.", default=1.0, minimum=0)
    entailment_weight: float = setting(
        "The weight of the entailment critic.", default=0.1, minimum=0
    )
    candidates: int = setting("How many summaries to propose.", default=8, minimum=1)
    propose: str = setting(
        'Propose them by "beams", or by "sampling".', default="beams", choices=("beams", "sampling")
    )
    top_p: float = setting("The nucleus, when they are sampled.", default=0.9)
    max_new_tokens: int = setting("The most tokens in a summary.", default=140, minimum=1)
    min_new_tokens: int | None = setting("The fewest. By default the model's own.", default=None)
    prefix: str | None = setting(
        "Text to put before each document. By default the model's own, such as T5's.", default=None
    )
    seed: int = setting("Fixes the samples.", default=0, minimum=0)


class SummarizeConfig(ModelEnvironment, Summarising):
    pass
