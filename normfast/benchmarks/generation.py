"""Sampling and beam search in `generate`, with 24-token prompts, and exactly 40 new tokens."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from normfast.benchmarks import machine, peers
from normfast.benchmarks.subject import Subject
from normfast.benchmarks.timing import Entry, Workload, Workloads
from normfast.generation.generate import generate

_LENGTH, _NEW, _CHECKED = 24, 40, 4  # tokens, tokens and rows
_TOP_P = {"do_sample": True, "top_p": 0.95, "top_k": 0, "temperature": 1.0}
_WORK: dict[str, tuple[int, Mapping[str, Any]]] = {
    "top-p 0.95, 1 prompt": (1, _TOP_P),
    "top-p 0.95, 32 prompts": (32, _TOP_P),
    "4 prompts × 8 beams": (4, {"do_sample": False, "num_beams": 8}),
}
# How far a precision may stray from the fp32 model: in the share of samples outside its nucleus,
# and in the log-probability of a beam's mean token.
_SLACK = {"float32": (0.03, 0.02), "int8": (0.15, 0.3)}


def new_tokens(
    function: Any, model: Any, ids: Tensor, settings: Mapping[str, Any], count: int = _NEW
) -> Tensor:
    """Return exactly `count` tokens from `function`, which is ours or a model's `generate`."""
    fixed = {"min_new_tokens": count, "max_new_tokens": count, "repetition_penalty": 1.0}
    sequences: Tensor = function(
        model, ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **fixed, **settings
    )
    return sequences[:, -count:]


def logprobs(subject: Subject, prompts: Tensor, new: Tensor) -> Tensor:
    """Return [rows, new tokens, V] log-probabilities under the fp32 model, with EOS banned."""
    model = subject.model
    if model.config.is_encoder_decoder:
        logits = model(prompts, labels=new.contiguous()).logits
    else:
        ids = torch.cat([prompts, new[:, :-1]], 1)
        logits = model(ids, attention_mask=torch.ones_like(ids)).logits[:, -new.shape[1] :]
    logits[..., subject.eos_ids] = -torch.inf
    normalized: Tensor = logits.log_softmax(-1)
    return normalized


def mean_logprob(subject: Subject, prompts: Tensor, new: Tensor) -> float:
    return float(logprobs(subject, prompts, new).gather(-1, new[..., None]).mean())


def _checker(
    subject: Subject, prompts: Tensor, settings: Mapping[str, Any], dtype: str
) -> Callable[[Tensor], bool]:
    """Return a check by the model's own scores, since samplers share no random numbers."""
    outside, shortfall = _SLACK[dtype]

    def score(new: Tensor) -> float:
        if "top_p" not in settings:
            return mean_logprob(subject, prompts[:_CHECKED], new[:_CHECKED])
        exact = logprobs(subject, prompts[:_CHECKED], new[:_CHECKED])
        chosen = exact.gather(-1, new[:_CHECKED, :, None])
        above = (exact.exp() * (exact > chosen)).sum(-1)
        return float((above < settings["top_p"]).float().mean())

    if "top_p" in settings:
        least = 1 - outside
    else:
        model = subject.model
        least = score(new_tokens(type(model).generate, model, prompts, settings)) - shortfall
    return lambda new: new.shape == (len(prompts), _NEW) and score(new) >= least


def _workload(subject: Subject, name: str, dtype: str, peer: peers.CTranslate2) -> Workload:
    count, settings = _WORK[name]
    prompts, model = subject.prompts(count, _LENGTH), subject.model
    own = subject.in_dtype(dtype)
    runs = {"normfast": partial(new_tokens, generate, own, prompts, settings)}
    if dtype == "float32":
        runs["transformers"] = partial(new_tokens, type(model).generate, model, prompts, settings)
    entries = {entry: Entry(run) for entry, run in runs.items()}
    if peer.can_run:
        entries["CTranslate2"] = peer.entry(prompts, _NEW, settings)
    costs = machine.generation_costs(
        own, count, _LENGTH, _NEW, count * settings.get("num_beams", 1)
    )
    return Workload(entries, _checker(subject, prompts, settings, dtype), costs=costs)


def workloads(subject: Subject) -> Workloads:
    for dtype in _SLACK:
        peer = peers.CTranslate2(subject, dtype)
        for name in _WORK:
            yield f"generate in {dtype}, {name}", partial(_workload, subject, name, dtype, peer)
