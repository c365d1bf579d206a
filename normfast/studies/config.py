"""The settings of `normfast.study`."""

from collections.abc import Sequence
from typing import Any

from normfast.arguments import require_integer
from normfast.data.tables import Source, as_sources
from normfast.settings import MODEL, Config, Flag, setting
from normfast.shared_settings import A_PATH, FILES, MODEL_FLAG, PATHS, Folder, ModelEnvironment
from normfast.studies.methods import PUBLISHED


class Study(Config):
    title = "Study"

    model: Any = setting(
        "A causal model, as for `train`.", kw_only=False, flag=MODEL_FLAG._replace(default=MODEL)
    )
    human: Source | Sequence[Source] = setting(
        f"Human documents, one in each row, in {FILES}. They are cut into windows of a prompt and "
        "its continuation.",
        kw_only=False,
        flag=PATHS,
    )
    output_dir: Folder = setting(
        "A new or empty folder, unless the study is resumed.", kw_only=False, flag=A_PATH
    )
    text_column: str | None = setting("The documents' column, if it is not `text`.", default=None)
    methods: Sequence[str] = setting(
        'The methods: "greedy", "sampling", "beams=16", or such as "temperature=0.8,top_p=0.9".',
        default=PUBLISHED,
        flag=Flag(list[str], name="method"),
    )
    texts: int = setting(
        "The texts for each method, if there are that many windows.", default=5000, minimum=2
    )
    beam_texts: int | None = setting(
        "The texts for beam search, which is slow. By default as many.", default=None, minimum=2
    )
    sweep_texts: int = setting(
        "The texts for each point of the plots against k and p, and of `tune`. 0 skips the plots.",
        default=32,
        minimum=0,
    )
    prompt_tokens: int = setting("The tokens in each prompt.", default=40, minimum=1)
    new_tokens: int = setting("The tokens in each continuation.", default=200, minimum=1)
    phrase: str = setting(
        "The phrase whose probability is plotted as it repeats.", default=" I don't know."
    )
    tune: bool = setting(
        "Also find the top_p, the top_k and the temperature that match human perplexity.",
        default=False,
    )
    ratings: Source | Sequence[Source] = setting(
        "Filled rating sheets of this study's texts, for HUSE.", default=(), flag=PATHS
    )
    ratings_key: Folder | None = setting("Those sheets' key.json.", default=None, flag=A_PATH)
    seed: int = setting("Fixes the order of the windows, and the samples.", default=0, minimum=0)
    batch_size: int = setting(
        "The rows in a batch. It changes only the speed and the memory.", default=64, minimum=1
    )
    resume: bool = setting(
        "Keep the texts that are already there. The methods and the numbers of texts may differ.",
        default=False,
    )


class StudyConfig(ModelEnvironment, Study):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tune:
            require_integer("sweep_texts", self.sweep_texts, 1)
        if not self.phrase.strip():
            raise ValueError("phrase is empty")
        if bool(as_sources(self.ratings)) != (self.ratings_key is not None):
            raise ValueError("ratings and ratings_key go together")
