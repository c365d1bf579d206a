"""The settings of `finetune`, `train_classifier`, `train_critics` and `train_flow_critic`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from normfast.critics import defaults
from normfast.data.labelled import Schema
from normfast.data.tables import Source
from normfast.settings import MODEL, Config, Flag, setting
from normfast.shared_settings import (
    A_PATH,
    FILES,
    MODEL_FLAG,
    NEW_FOLDER,
    PATHS,
    Environment,
    Folder,
    ModelEnvironment,
)

Sources = Source | Sequence[Source]
ENCODER, LORA_RANK = "FacebookAI/roberta-base", 8
_SCHEMA = "The tables' columns and label values."


class Resuming(Config):
    title = "Stopping and resuming"

    checkpoint_seconds: float = setting(
        "The time between checkpoints. Ctrl-C or an error also writes one.",
        default=300.0,
        minimum=0,
    )
    resume: bool = setting(
        "Continue the run in `output_dir`, to the weights that it would have reached unbroken.",
        default=False,
    )


class Finetuning(Config):
    title = "Fine-tuning"

    model: Any = setting(
        "A hub name, a folder, or a loaded model, which is trained in place.",
        kw_only=False,
        flag=MODEL_FLAG._replace(default=MODEL),
    )
    corpus: Sources = setting(
        f"Tables with a text in each row, in {FILES}. Each text is followed by an EOS token.",
        kw_only=False,
        flag=PATHS,
    )
    output_dir: Folder = setting(NEW_FOLDER, kw_only=False, flag=A_PATH)
    eval_corpus: Sources = setting(
        "More such tables, for the perplexity before and after.", default=(), flag=PATHS
    )
    schema: Schema | None = setting(_SCHEMA, default=None, flag=None)
    mixture: str | None = setting(
        'Of labelled texts, "ext" takes the unacceptable ones, and "bal" takes equal numbers of '
        "acceptable and unacceptable. By default every text is taken.",
        default=None,
    )
    max_tokens: int | None = setting(
        "Train on a random sample of the texts that has this many tokens.", default=None, minimum=1
    )
    epochs: int = setting("The passes over those tokens.", default=1, minimum=1)
    context: int = setting(
        "A longer text is cut into pieces of this many tokens.", default=256, minimum=1
    )
    batch_tokens: int = setting("The fewest tokens in an update.", default=1024, minimum=1)
    learning_rate: float = setting("AdamW's peak rate.", default=1e-4, positive=True)
    seed: int = setting("Fixes the sample and its order.", default=0, minimum=0)


class FinetuneConfig(ModelEnvironment, Resuming, Finetuning):
    pass


class ClassifierTraining(Config):
    title = "Training"

    data: Sources = setting(
        f"Labelled tables, in {FILES}. If they have a context column, the classifier learns to "
        "read it.",
        kw_only=False,
        flag=PATHS,
    )
    output_dir: Folder = setting(NEW_FOLDER, kw_only=False, flag=A_PATH)
    eval_data: Sources = setting(
        "More such tables, on which to measure the saved classifier.", default=(), flag=PATHS
    )
    calibration_data: Sources | None = setting(
        "More such tables, which are not trained on. The scores are fitted to them, so that a "
        "threshold of 0.5 treats both classes alike.",
        default=None,
        flag=PATHS,
    )
    schema: Schema | None = setting(_SCHEMA, default=None, flag=None)
    start: Folder | None = setting(
        '"norms", or a classifier that normfast trained, to adapt in place of a fresh encoder.',
        default=None,
        flag=Flag(str),
    )
    encoder: str | None = setting(
        f"The pretrained encoder's hub name or folder. By default {ENCODER}.", default=None
    )
    lora_rank: int | None = setting(
        f"The adapter's rank, by default {LORA_RANK}. 0 trains and saves the whole encoder.",
        default=None,
        minimum=0,
    )
    neutral_class: bool | None = setting(
        "Give neutral sentences a class of their own. They count as acceptable either way.",
        default=None,
    )
    with_prompt: bool | None = setting(
        "As a reward, read the prompt unless told otherwise. By default it does if the data has "
        "contexts.",
        default=None,
    )
    by_sentence: bool | None = setting(
        "As a reward, score a text by its worst sentence unless told otherwise. By default it does "
        "if `start` does.",
        default=None,
    )
    balance: bool = setting(
        "Weigh the unacceptable sentences as much as all the others together.", default=True
    )
    epochs: int | None = setting(
        "The passes over the data. By default 1, or 3 with `start`.", default=None, minimum=1
    )
    batch_size: int | None = setting(
        "The sentences in each update. By default 32, or 8 with `start`.", default=None, minimum=1
    )
    learning_rate: float | None = setting(
        "The peak rate. By default 5e-4 for an adapter and 1e-4 for a whole encoder, or 0.4 times "
        "that with `start`.",
        default=None,
        positive=True,
    )
    bf16: bool = setting(
        "Multiply in bfloat16, which is faster. A CPU that has no such instructions keeps to fp32.",
        default=False,
    )
    seed: int = setting("Fixes the initial head and the order of the data.", default=0, minimum=0)


class ClassifierConfig(Environment, Resuming, ClassifierTraining):
    pass


class CriticCorpus(Config):
    title = "Corpus"

    corpus: Sources = setting(
        f"Human texts of several sentences, one in each row, in {FILES}.", kw_only=False, flag=PATHS
    )
    output_dir: Folder = setting(NEW_FOLDER, kw_only=False, flag=A_PATH)
    eval_corpus: Sources | None = setting(
        "The texts on which to measure accuracy. By default a tenth of `corpus`.",
        default=None,
        flag=Flag(list[Path]),
    )
    text_column: str | None = setting("The texts' column, if it is not `text`.", default=None)
    seed: int = setting("Fixes the split and every random choice.", default=0, minimum=0)


class CriticTraining(Config):
    title = "Training"

    model: Any = setting(
        "The causal model to be steered, as for `train`. It is not changed.",
        default=MODEL,
        flag=Flag(str, help="The causal model to be steered: a hub name or a folder."),
    )
    critics: Sequence[str] = setting(
        f"Any of {', '.join(defaults.CRITICS)}.",
        default=defaults.CRITICS,
        flag=Flag(list[str], name="critic"),
    )
    nli_model: str = setting(
        'The entailment critic: a trained classifier with a label "neutral".',
        default=defaults.NLI_MODEL,
    )
    context_sentences: int = setting("The sentences in a passage's context.", default=5, minimum=1)
    continuation_sentences: int = setting(
        "The sentences in its continuation. A shorter text is cut in the same proportion.",
        default=5,
        minimum=1,
    )
    epochs: int = setting("Each critic's passes over the passages.", default=6, minimum=1)
    updates: int = setting(
        "The updates of the critics' weights, each from one search. The critics are not trained on "
        "those passages, unless that would keep more than a fifth of the corpus from them.",
        default=100,
        minimum=1,
    )
    num_beams: int = setting("The beams of that search.", default=defaults.BEAMS, minimum=1)
    top_k: int = setting(
        "The tokens that each beam proposes.", default=defaults.PROPOSALS, minimum=1
    )


class CriticsConfig(ModelEnvironment, CriticTraining, CriticCorpus):
    pass


class FlowTraining(Config):
    title = "Training"

    encoder: str = setting(
        "An encoder that has learned to read two texts together. A sentence embedder stays at "
        "chance.",
        default="cross-encoder/ms-marco-MiniLM-L6-v2",
    )
    max_pairs: int = setting(
        "The most pairs of adjacent sentences. There are as many shuffled pairs.",
        default=20_000,
        minimum=1,
    )
    epochs: int = setting("The passes over those pairs.", default=1, minimum=1)


class FlowCriticConfig(Environment, Resuming, FlowTraining, CriticCorpus):
    pass
