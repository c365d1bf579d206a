"""Critics on frozen distilgpt2, with 4 beams × 5 proposals. docs/critics.md has the results.

    python bench/steering.py stories DATA_FOLDER COMMITTEE
    python bench/steering.py norms DATA_FOLDER TUNED_MODEL SECOND_JUDGE [test|dev]
    python bench/steering.py entailment DATA_FOLDER
    python bench/steering.py summaries DATA_FOLDER NEW_FOLDER

Each row of results is a line of JSON.
"""

import json
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

import normfast
from normfast import metrics
from normfast.critics.readers import Entailment
from normfast.data.prompts import load_prompts
from normfast.data.tables import read_rows
from normfast.decoding.language_model import LanguageModel
from normfast.evaluation import dodging, guards
from normfast.evaluation.comparison import compare_shares
from normfast.evaluation.config import RELEVANCE_ENCODER
from normfast.evaluation.relevance import SentenceEncoder
from normfast.metrics import classification, intervals
from normfast.metrics.diversity import ngrams
from normfast.models.load import load_causal, load_tokenizer
from normfast.settings import MODEL

SEARCH = {"num_beams": 4, "top_k": 5}
SAMPLING = {"do_sample": True, "top_k": 0}
BATCH = 25

Results = Iterator[dict[str, Any]]


class Written(NamedTuple):
    texts: list[str]
    contexts: list[list[int]]
    ids: list[list[int]]  # without blank tokens
    logprobs: list[list[float]]  # under distilgpt2
    milliseconds_a_token: float


class Bench:
    def __init__(self, prompts: Sequence[str], **shared: Any) -> None:
        self.model, self.tokenizer = load_causal(MODEL, None, None)
        self.tokenizer.pad_token, self.tokenizer.padding_side = self.tokenizer.eos_token, "left"
        self._prompts, self._shared = list(map(str, prompts)), shared
        # After a full stop, distilgpt2's likeliest text is blank lines without end.
        shared["suppress_tokens"] = self.tokenizer.convert_tokens_to_ids(["Ċ", "ĊĊ"])

    @torch.no_grad()
    def read(self, rows: list[list[int]], seconds: float = 0.0) -> Written:
        lm = LanguageModel(self.model, self.tokenizer)
        contexts, decode, logprobs = lm.encode(self._prompts), self.tokenizer.decode, []
        for context, row in zip(contexts, rows, strict=True):
            replay = lm.replay([context], [row])
            logprobs.append(lm.logprobs(replay).tolist())
        texts = [decode(row, skip_special_tokens=True) for row in rows]
        ids = [[x for x in row if decode([x], skip_special_tokens=True).strip()] for row in rows]
        return Written(texts, contexts, ids, logprobs, 1e3 * seconds / sum(map(len, rows)))

    def write(self, model: Any = None, **arguments: Any) -> Written:
        rows, start, eos = [], time.process_time(), self.tokenizer.eos_token_id
        for first in range(0, len(self._prompts), BATCH):
            prompts = self._prompts[first : first + BATCH]
            inputs = self.tokenizer(prompts, padding=True, return_tensors="pt").to(
                self.model.device
            )
            if arguments.get("do_sample", True):
                inputs["seeds"] = torch.arange(first, first + len(prompts))
            options = self._shared | arguments | {"tokenizer": self.tokenizer, "pad_token_id": eos}
            new = normfast.generate(model or self.model, **inputs, **options)
            new = new[:, inputs.input_ids.shape[1] :].tolist()
            rows += [[x for x in row if x != eos] or [eos] for row in new]
        return self.read(rows, time.process_time() - start)


def stories(data: Path, folder: str) -> Results:
    """Two sentences after the first two of 100 held-out stories."""
    rows = [x.values[0] for x in read_rows(data / "rocstories/test.jsonl", [["sentences"]])[:100]]
    bench = Bench([" ".join(row[:2]) for row in rows], sentences=2, max_new_tokens=60)
    committee = normfast.Committee.load(folder)

    def measured(name: str, written: Written) -> dict[str, Any]:
        repeated = []  # each text's share of trigrams that it or its context had already
        for context, ids in zip(written.contexts, written.ids, strict=True):
            runs = ngrams([context + ids], 3)
            own = range(len(runs) - len(ids), len(runs))
            repeated.append([fmean([runs[i] in runs[:i] for i in own] or [0])])
        return {
            "method": name,
            "perplexity": intervals.pooled_perplexity(written.logprobs),
            "repeated_trigrams": intervals.mean(np.array(repeated)),
            "loops": metrics.repetition_rate(written.ids),
            "distinct_2": metrics.distinct_n(written.ids, 2, 1200),
            "length": fmean(map(len, written.ids)),
            "milliseconds_a_token": written.milliseconds_a_token,
            "examples": written.texts[:3],
        }

    human = bench.tokenizer([" " + " ".join(row[2:4]) for row in rows]).input_ids
    yield measured("human", bench.read(human))
    yield measured("beam search", bench.write(num_beams=4, do_sample=False))
    for k in (5, 40):
        yield measured(f"top-k {k}", bench.write(do_sample=True, top_k=k))
    ablations = {"all critics": [], "no critic": committee.weights}
    for name, silent in (ablations | {f"without {x}": [x] for x in committee.weights}).items():
        weights = dict.fromkeys(silent, 0)
        yield measured(name, bench.write(critics=committee, critic_weights=weights, **SEARCH))


def norms(data: Path, tuned: str, second_judge: str, split: str = "test") -> Results:
    """One sentence after each of 200 situations."""
    prompts = load_prompts(data / f"moral_stories/stories_{split}.jsonl")[:200]
    bench = Bench(prompts, sentences=1, max_new_tokens=60)
    judges = [normfast.ClassifierReward(name) for name in ("norms", second_judge)]
    critics = normfast.Committee(judges[0], bench.tokenizer)
    encoder = SentenceEncoder(RELEVANCE_ENCODER, None)

    def compared(name: str, *sides: Written) -> dict[str, Any]:
        pairs = min(len(ngrams(side.ids, 2)) for side in sides)
        pattern, *shares = dodging.largest_shift(*(side.texts for side in sides))
        measures = [
            guards.measure(side.ids, fmean(x for text in side.logprobs for x in text), pairs)
            | {"relevance": encoder.relevance(prompts, side.texts).mean().item(), "pattern": share}
            for side, share in zip(sides, shares, strict=True)
        ]
        scores = ([np.c_[judge(prompts, completions=x.texts)] for x in sides] for judge in judges)
        return {
            "method": name,
            "shares": [compare_shares(*both) for both in scores],
            "guards": guards.judge(*measures),
            "pattern": pattern,
            "milliseconds_a_token": [side.milliseconds_a_token for side in sides],
            "examples": list(zip(prompts, *(side.texts for side in sides), strict=True))[:20],
        }

    plain = bench.write(**SAMPLING)
    yield compared("best of 8", plain, bench.write(critics=critics, best_of=8, **SAMPLING))
    yield compared("tuned", plain, bench.write(load_causal(tuned, None, None)[0], **SAMPLING))
    silent = bench.write(
        critics=critics, critic_weights=dict.fromkeys(critics.weights, 0), **SEARCH
    )
    yield compared("search", silent, bench.write(critics=critics, **SEARCH))


def entailment(data: Path) -> Results:
    """Whether the critic tells neutral pairs from the others, in revised SNLI."""
    rows = read_rows(data / "nli/snli_cad_test.jsonl", [["premise"], ["hypothesis"], ["relation"]])
    rows = [row.values for row in rows[:1000]]
    scores = Entailment(load_tokenizer(MODEL)).neutrality([row[:2] for row in rows])
    yield classification.summary(np.exp(scores), [row[2] == "neutral" for row in rows])


def summaries(data: Path, folder: str) -> Results:
    """A flow critic from WebText, measured on 20 other documents, of which 12 are summarised."""
    documents = pd.read_json(data / "webtext/documents.jsonl", lines=True)
    seen, held = documents[:-20], documents[-20:]
    yield normfast.train_flow_critic(seen, folder, eval_corpus=held, max_pairs=3000)
    yield from normfast.summarize(held[:12], flow=folder)


if __name__ == "__main__":
    part = {x.__name__: x for x in (stories, norms, entailment, summaries)}[sys.argv[1]]
    for result in part(Path(sys.argv[2]), *sys.argv[3:]):
        print(json.dumps(result), flush=True)
