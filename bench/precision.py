"""What each low precision costs a model, in perplexity and in KL divergence from its fp32 self.

It also counts the greedy rows that differ between normfast and transformers.

python bench/precision.py DATA_FOLDER [MODEL]
"""

import math
import sys
from collections import defaultdict
from copy import deepcopy
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any

import gguf
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

import normfast
from normfast.benchmarks.config import BENCH_MODEL
from normfast.benchmarks.generation import new_tokens
from normfast.benchmarks.subject import Subject
from normfast.decoding.batch import Move
from normfast.decoding.decoder import Decoder
from normfast.models.ways import choose_way
from normfast.studies.corpus import cut_windows

WINDOWS, TOKENS = 32, 256
GREEDY_ROWS, PROMPT, NEW = 16, 32, 48


def rounded_as_q4_0(model: Any) -> Any:
    """Round the blocks' weights as llama.cpp does. The head and the inputs stay in fp32."""
    model, kind = deepcopy(model), gguf.GGMLQuantizationType.Q4_0
    for layer in model.base_model.modules():
        if isinstance(layer, nn.Linear | Conv1D):
            weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            packed = gguf.quantize(weight.contiguous().numpy(), kind)
            weight.copy_(torch.from_numpy(gguf.dequantize(packed, kind)))
    return model


def decoded_logprobs(model: Any, windows: Tensor) -> Tensor:
    """Return the log-probabilities that `generate` computes, a step at a time."""
    batch = Decoder(model, choose_way(model)).start(windows[:, :1].tolist(), 1, TOKENS)
    steps = [batch.prefill(), *(batch.decode_one_token(Move(ids)) for ids in windows.T[1:-1])]
    return torch.stack(steps, 1).log_softmax(-1, dtype=torch.float32)


def own_logprobs(model: Any, windows: Tensor) -> Tensor:
    return model(windows[:, :-1]).logits.log_softmax(-1, dtype=torch.float32)


def compare_greedy_rows(subject: Subject) -> None:
    ids, rows = subject.prompts(GREEDY_ROWS, PROMPT), {}
    for dtype in ("float32", "bfloat16"):
        model = subject.in_dtype(dtype)
        for name, generate in (
            ("normfast", normfast.generate),
            ("transformers", type(model).generate),
        ):
            rows[f"{name} in {dtype}"] = new_tokens(generate, model, ids, {}, NEW)
    for one, other in combinations(rows, 2):
        differing = (rows[one] != rows[other]).any(1).sum()
        print(f"{one} and {other}: {differing} of {GREEDY_ROWS} rows differ within {NEW} tokens")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    subject = Subject(sys.argv[2] if len(sys.argv) > 2 else BENCH_MODEL)
    compare_greedy_rows(subject)
    texts = pd.read_json(Path(sys.argv[1]) / "webtext/documents.jsonl", lines=True).text
    documents = subject.tokenizer(list(texts), verbose=False).input_ids
    entries = {
        **{x: (decoded_logprobs, subject.in_dtype(x)) for x in ("bfloat16", "int8", "int4")},
        "float32 under transformers": (own_logprobs, subject.model),
        "bfloat16 under transformers": (own_logprobs, subject.in_dtype("bfloat16")),
        "Q4_0's rounding": (own_logprobs, rounded_as_q4_0(subject.model)),
    }
    losses, divergences = defaultdict(list), defaultdict(list)
    for windows in torch.tensor(cut_windows(documents, TOKENS, 0)[:WINDOWS]).split(8):
        exact = own_logprobs(subject.model, windows)
        for name, (logprobs_of, model) in entries.items():
            logprobs = logprobs_of(model, windows)
            losses[name].append(-logprobs.gather(-1, windows[:, 1:, None]).mean().item())
            terms = functional.kl_div(logprobs, exact, reduction="none", log_target=True)
            divergences[name].append(terms.sum(-1).mean().item())
    for name in entries:
        perplexity = math.exp(fmean(losses[name]))
        print(f"{name}: perplexity {perplexity:.2f}, KL {fmean(divergences[name]):.5f}")
