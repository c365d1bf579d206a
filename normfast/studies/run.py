"""`normfast.study`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from normfast import storage
from normfast.data.corpus import read_texts
from normfast.data.labelled import Schema
from normfast.data.tables import as_sources
from normfast.decoding.language_model import frozen
from normfast.models.load import load_causal, name_of
from normfast.models.structure import context_length
from normfast.models.tokens import encode, opening_ids, without_opening
from normfast.report import study as files
from normfast.report.progress import stage
from normfast.report.typicality import huse_of_study
from normfast.settings import configured_by
from normfast.studies import analysis
from normfast.studies.config import StudyConfig
from normfast.studies.corpus import Corpus, claimed, cut_windows, require_free
from normfast.studies.methods import Method
from normfast.studies.tracing import Trace, Tracer
from normfast.version import __version__


def _parse(methods: Sequence[str]) -> list[Method]:
    given = [methods] if isinstance(methods, str) else methods
    return list({str(method): method for method in map(Method.parse, given)}.values())


def _compare(
    config: StudyConfig, corpus: Corpus, methods: list[Method], name: str
) -> tuple[dict[str, Any], dict[str, list[Trace]]]:
    """Return the table, the tuned settings and the curves, and the traces that they come from."""
    texts, ratings = config.texts, {}
    if config.ratings_key is not None:
        ratings = huse_of_study(
            config.ratings_key, as_sources(config.ratings), name, config.encoding
        )
    beam_texts, sweep_texts = min(config.beam_texts or texts, texts), min(config.sweep_texts, texts)
    traces = {"human": corpus.human(methods, texts)} | {
        str(x): corpus.written(x, beam_texts if x.beams > 1 else texts) for x in methods
    }
    stage("Measuring the texts", config.progress)
    rows = analysis.table(traces, corpus.tracer.eos_ids)
    results = {
        "table": [row | {"huse": ratings.get(row["method"])} for row in rows],
        "tuned": analysis.tune(corpus, traces["human"][:sweep_texts]) if config.tune else [],
        "curves": analysis.curves(corpus, traces, sweep_texts),
    }
    return results, traces


@configured_by(StudyConfig)
def study(config: StudyConfig) -> dict[str, Any]:
    """Compare decoding methods with human text, and write a table and a report with plots.

    Returns:
        What is written to `study.json`.

    Raises:
        ValueError: a setting or a method cannot be used, or the documents are too short.
        FileExistsError: `output_dir` holds something else.

    Example:
        ```python
        normfast.study("openai-community/gpt2", "articles.jsonl", "study", texts=200)
        ```
    """
    methods, folder = _parse(config.methods), Path(config.output_dir).resolve()
    require_free(folder, config.resume)
    reading = Schema(text_column=config.text_column), config.encoding
    documents = [x for source in as_sources(config.human) for x in read_texts(source, *reading)]
    if not documents:
        raise ValueError("human is empty")

    stage("Loading the model", config.progress)
    model, tokenizer = load_causal(config.model, config.tokenizer, config.device)
    *encoded, phrase = encode(model, tokenizer, [*documents, config.phrase], False)
    opening, cut = opening_ids(tokenizer), config.prompt_tokens
    size = cut + config.new_tokens
    if (positions := context_length(model)) and len(opening) + size - 1 > positions:
        raise ValueError(
            f"a window has {len(opening) + size} tokens, and the model has only {positions} "
            "positions: lower prompt_tokens or new_tokens"
        )
    windows = cut_windows(encoded, size, config.seed)
    run = config.values("prompt_tokens", "new_tokens", "seed")
    identity = run | {
        "model": storage.weights_digest(model.parameters()),
        "human text": storage.digest(encoded),
    }
    name = storage.digest(identity)
    sweep_texts = min(config.sweep_texts, config.texts, len(windows))
    with frozen(model) as inner:
        corpus = Corpus(
            tracer=Tracer(inner, tokenizer, config.new_tokens),
            prompts=[opening + without_opening(window[:cut], opening) for window in windows],
            continuations=[window[cut:] for window in windows],
            folder=folder,
            seed=config.seed,
            batch_size=config.batch_size,
            progress=config.progress,
        )
        with claimed(folder, identity):
            results, traces = _compare(config, corpus, methods, name)
            results["curves"]["phrase"] = analysis.repeated_phrase(
                corpus.tracer, opening, phrase, size
            )
            record = {
                "format_version": files.FORMAT_VERSION,
                "normfast_version": __version__,
                "id": name,
                "run": {
                    "model": name_of(model),
                    **run,
                    "sweep_texts": sweep_texts,
                    "phrase": config.phrase,
                },
                **results,
            }
            stage("Writing the report", config.progress)
            files.write_study(folder, record, files.texts_of(tokenizer, corpus.prompts, traces))
    return record
