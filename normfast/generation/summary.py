"""`normfast.summarize`: an encoder-decoder proposes summaries, and critics choose among them."""

import math
import os
from collections.abc import Sequence
from functools import partial
from itertools import combinations, pairwise
from statistics import fmean
from typing import Any

import torch
from torch.nn import functional

from normfast.critics.passages import sentences_of
from normfast.critics.readers import Entailment, memoized
from normfast.data.prompts import load_prompts
from normfast.devices import Device, choose_device
from normfast.generation.config import SUMMARISER, SummarizeConfig
from normfast.generation.generate import generate, generate_seeded
from normfast.models.load import load_config, load_generator, load_tokenizer, name_of
from normfast.models.shallow_copy import shallow_copy
from normfast.models.structure import position_table_size
from normfast.models.tokens import eos_ids
from normfast.notices import warn
from normfast.ops.cross_entropy import scaled_cross_entropy
from normfast.report.progress import stage, track
from normfast.rewards.classifier import ClassifierReward
from normfast.settings import configured_by

_NO_EVIDENCE = math.log(0.5)  # a lone sentence must neither win nor lose by having no pair


class _Proposer:
    def __init__(self, model: Any, tokenizer: Any, prefix: str | None, device: Device) -> None:
        if isinstance(model, str | os.PathLike):
            name, device = os.fspath(model), choose_device(device)
            self._require_seq2seq(load_config(name), name)
            model = load_generator(name)
            tokenizer = name if tokenizer is None else tokenizer
        elif tokenizer is None:
            raise ValueError("a loaded model needs its tokenizer: pass tokenizer=")
        self._require_seq2seq(model.config, name_of(model))
        if isinstance(tokenizer, str | os.PathLike):
            tokenizer = load_tokenizer(os.fspath(tokenizer))
        self.model = model if device is None else model.to(choose_device(device))
        task = (getattr(model.config, "task_specific_params", None) or {}).get("summarization", {})
        self.tokenizer, self._prefix = (
            tokenizer,
            task.get("prefix", "") if prefix is None else prefix,
        )
        self._settings = {key: task[key] for key in ("no_repeat_ngram_size",) if key in task}
        self._limit = min(position_table_size(model) or 2**31, tokenizer.model_max_length)

    @staticmethod
    def _require_seq2seq(config: Any, name: str) -> None:
        if not config.is_encoder_decoder:
            raise ValueError(f"{name} is no encoder-decoder: use one such as {SUMMARISER}")

    @torch.no_grad()
    def __call__(self, document: str, seed: int, index: int, **settings: Any) -> dict[str, float]:
        """Return each distinct summary with its mean log-probability, in the order proposed."""
        model, tokenizer, text = self.model, self.tokenizer, self._prefix + document
        if (size := len(tokenizer(text, verbose=False).input_ids)) > self._limit:
            message = f"reading only the first {self._limit} of a document's {size} tokens"
            warn(message)
        ids = tokenizer(
            text, truncation=True, max_length=self._limit, return_tensors="pt"
        ).input_ids
        ids = ids.to(model.device)
        run = partial(generate, model)
        if settings["do_sample"]:
            run = partial(generate_seeded, model, seed, index)
        sequences = run(ids, attention_mask=torch.ones_like(ids), **self._settings | settings)

        # A search's own scores are after its bans and penalties, and sampling returns none.
        fast, targets = shallow_copy(model), sequences[:, 1:]
        states = fast.get_encoder()(ids)[0].expand(len(sequences), -1, -1)
        logits = fast(encoder_outputs=(states,), decoder_input_ids=sequences[:, :-1]).logits
        ends = torch.isin(targets, targets.new_tensor(sorted(eos_ids(model, tokenizer))))
        counted = ends.cumsum(1) <= ends  # up to the first EOS
        totals = scaled_cross_entropy(logits, targets, counted.float(), reduction="none").sum(1)
        texts = [text.strip() for text in tokenizer.batch_decode(targets, skip_special_tokens=True)]
        return dict(zip(texts, (-totals / counted.sum(1)).tolist(), strict=True))


def _load_flow(flow: str | os.PathLike[str] | ClassifierReward, device: Device) -> ClassifierReward:
    critic = flow if isinstance(flow, ClassifierReward) else ClassifierReward(flow, device=device)
    if not (critic.knows_context and critic.with_prompt):
        raise ValueError(
            f"{critic.name_or_path} does not judge pairs of sentences: "
            "train a flow critic with `normfast critics flow`"
        )
    return critic


def _criticise(
    texts: Sequence[str], flow: ClassifierReward | None, nli: Entailment | None
) -> dict[str, list[float]]:
    summaries, scores = [[x.strip() for x in sentences_of(text)] for text in texts], {}
    if flow is not None:
        values = memoized(
            {},
            [list(pairwise(own)) for own in summaries],
            lambda pairs: functional.logsigmoid(flow.log_odds(pairs, as_pairs=True)).tolist(),
        )
        scores["flow"] = [fmean(own or [_NO_EVIDENCE]) for own in values]
    if nli is not None:
        values = memoized({}, [list(combinations(own, 2)) for own in summaries], nli.neutrality)
        scores["entailment"] = [min(own, default=_NO_EVIDENCE) for own in values]
    return scores


def _generation_settings(config: SummarizeConfig) -> dict[str, Any]:
    count = config.candidates
    settings = {"num_return_sequences": count, "max_new_tokens": config.max_new_tokens}
    own: dict[str, Any] = {"max_length": None, "num_beams": count, "do_sample": False}
    if config.min_new_tokens is not None:
        own |= {"min_new_tokens": config.min_new_tokens, "min_length": None}
    if config.propose == "sampling":
        own |= {"num_beams": 1, "do_sample": True, "top_k": 0, "top_p": config.top_p}
        own |= {"early_stopping": False, "length_penalty": 1.0}
    return settings | own


@configured_by(SummarizeConfig)
def summarize(config: SummarizeConfig) -> list[dict[str, Any]]:
    """Summarise each document, by the candidate with the best weighted sum of three scores.

    They are the model's mean log-probability, the flow critic's mean over adjacent sentences, and
    the lowest log P(neutral) of any sentence against an earlier one.

    Returns:
        For each document its `summary`, the `likeliest` candidate, and all the `candidates` with
        their scores, best first.

    Raises:
        ValueError: a setting cannot be used, or the model is not an encoder-decoder.

    Example:
        ```python
        print(normfast.summarize([article], flow="flow")[0]["summary"])
        ```
    """
    weights = {"logprob": 1.0, "flow": config.flow_weight, "entailment": config.entailment_weight}
    column = config.text_column or "text"
    texts = load_prompts(
        config.documents, column, "documents", config.encoding, lists_are_sentences=True
    )
    device, nli_model = config.device, config.nli_model
    stage("Loading the models", config.progress)
    critic = None if config.flow is None else _load_flow(config.flow, device)
    proposer = _Proposer(config.model, config.tokenizer, config.prefix, device)
    nli = None if nli_model is None else Entailment(proposer.tokenizer, nli_model, device)

    results = []
    for index, text in enumerate(track(texts, "Summarising", config.progress)):
        found = proposer(text, config.seed, index, **_generation_settings(config))
        columns = {"logprob": list(found.values())} | _criticise(list(found), critic, nli)
        rows = [{name: own[i] for name, own in columns.items()} for i in range(len(found))]
        scored: list[dict[str, Any]] = [
            {"text": summary, "score": sum(weights[name] * x for name, x in row.items()), **row}
            for summary, row in zip(found, rows, strict=True)
        ]
        scored.sort(key=lambda row: (not row["text"], -row["score"]))
        likeliest = max(found, key=found.__getitem__)
        results.append({"summary": scored[0]["text"], "likeliest": likeliest, "candidates": scored})
    return results
