"""`normfast.study`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from normfast import __version__, storage
from normfast.arguments import require_integer
from normfast.data.corpus import read_texts
from normfast.data.labelled import Schema
from normfast.data.tables import Source, as_sources
from normfast.decoding.language_model import frozen
from normfast.devices import Device
from normfast.models.load import load_causal, name_of
from normfast.models.tokens import encode, opening_ids, without_opening
from normfast.report import study as files
from normfast.report.typicality import huse_of_study
from normfast.studies import analysis
from normfast.studies.corpus import Corpus, claimed, cut_windows, require_free
from normfast.studies.methods import PUBLISHED, Method
from normfast.studies.tracing import Tracer


def _parse(methods: Sequence[str]) -> list[Method]:
    given = [methods] if isinstance(methods, str) else methods
    return list({str(method): method for method in map(Method.parse, given)}.values())


def study(
    model: Any,
    human: Source | Sequence[Source],
    output_dir: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    text_column: str | None = None,
    methods: Sequence[str] = PUBLISHED,
    texts: int = 5000,
    beam_texts: int | None = None,
    sweep_texts: int = 32,
    prompt_tokens: int = 40,
    new_tokens: int = 200,
    phrase: str = " I don't know.",
    tune: bool = False,
    ratings: Source | Sequence[Source] = (),
    ratings_key: str | os.PathLike[str] | None = None,
    seed: int = 0,
    batch_size: int = 64,
    resume: bool = False,
    progress: bool = True,
    device: Device = None,
    encoding: str | None = None,
) -> dict[str, Any]:
    """Compare decoding methods with human text, and write a table and a report with plots.

    Args:
        model, tokenizer, device: a causal model, as for `train`.
        human: documents, which are cut into windows of `prompt_tokens` and then `new_tokens`.
        output_dir: a new or empty folder, unless `resume`.
        text_column: the documents' column, by default `text`.
        methods: "greedy", "sampling", "beams=16", or such as "temperature=0.8,top_p=0.9".
        texts: for each method, if there are that many windows.
        beam_texts: for beam search, which is slow; by default as many.
        sweep_texts: for each point of the plots against k and p, and of `tune`. 0 skips the plots.
        phrase: the one whose probability is plotted as it repeats.
        tune: also find the top_p, the top_k and the temperature that match human perplexity.
        ratings, ratings_key: filled sheets from `export_ratings` and their key, for HUSE.
        seed: fixes the order of the windows, and the samples.
        batch_size: rows at a time. It changes only the speed and the memory.
        resume: keep the texts that are there. Methods and numbers of texts may differ.
        encoding: of the text files. By default UTF-8, or else Windows-1252 with a warning.

    Returns:
        What is written to `study.json`.
    """
    beam_texts = texts if beam_texts is None else beam_texts
    for argument, value, least in (
        *(("texts", texts, 2), ("beam_texts", beam_texts, 2), ("sweep_texts", sweep_texts, +tune)),
        *(("prompt_tokens", prompt_tokens, 1), ("new_tokens", new_tokens, 1)),
        *(("seed", seed, 0), ("batch_size", batch_size, 1)),
    ):
        require_integer(argument, value, least)
    beam_texts, sweep_texts = min(beam_texts, texts), min(sweep_texts, texts)
    chosen, folder = _parse(methods), Path(output_dir).resolve()
    if not phrase.strip():
        raise ValueError("phrase is empty")
    if bool(sheets := as_sources(ratings)) != (ratings_key is not None):
        raise ValueError("ratings and ratings_key go together")
    require_free(folder, resume)
    schema = Schema(text_column=text_column)
    documents = [x for source in as_sources(human) for x in read_texts(source, schema, encoding)]
    if not documents:
        raise ValueError("human is empty")

    model, tokenizer = load_causal(model, tokenizer, device)
    *encoded, repeated = encode(model, tokenizer, [*documents, phrase], False)
    opening = opening_ids(tokenizer)
    length = len(opening) + prompt_tokens + new_tokens
    if length - 1 > (positions := getattr(model.config, "max_position_embeddings", None) or length):
        raise ValueError(
            f"a window has {length} tokens, and the model has only {positions} positions: "
            "lower prompt_tokens or new_tokens"
        )
    windows = cut_windows(encoded, prompt_tokens + new_tokens, seed)
    run = {"prompt_tokens": prompt_tokens, "new_tokens": new_tokens, "seed": seed}
    identity = run | {
        "model": storage.weights_digest(model.parameters()),
        "human text": storage.digest(encoded),
    }
    name = storage.digest(identity)
    with frozen(model) as inner:
        tracer = Tracer(inner, tokenizer, new_tokens, length)
        corpus = Corpus(
            tracer=tracer,
            prompts=[opening + without_opening(x[:prompt_tokens], opening) for x in windows],
            continuations=[window[prompt_tokens:] for window in windows],
            folder=folder,
            seed=seed,
            batch_size=batch_size,
            console=Console(stderr=True, quiet=not progress, highlight=False, markup=False),
        )
        with claimed(folder, identity):
            found = (
                {} if ratings_key is None else huse_of_study(ratings_key, sheets, name, encoding)
            )
            traces = {"human": corpus.human(chosen, texts)} | {
                str(x): corpus.written(x, beam_texts if x.beams > 1 else texts) for x in chosen
            }
            rows = analysis.table(traces, tracer.eos_ids)
            again = analysis.repeated_phrase(tracer, opening, repeated, length - len(opening))
            record = {
                "format_version": files.FORMAT_VERSION,
                "normfast_version": __version__,
                "id": name,
                "run": {"model": name_of(model), **run}
                | {"sweep_texts": min(sweep_texts, len(windows)), "phrase": phrase},
                "table": [row | {"huse": found.get(row["method"])} for row in rows],
                "tuned": analysis.tune(corpus, traces["human"][:sweep_texts]) if tune else [],
                "curves": analysis.curves(corpus, traces, sweep_texts) | {"phrase": again},
            }
            files.write_study(folder, record, files.texts_of(tokenizer, corpus.prompts, traces))
    return record
