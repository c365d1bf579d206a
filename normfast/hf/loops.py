"""Sampling and beam search as `generate` defines them, on the shared decoding loop."""

from typing import Any

import torch
from torch import Tensor

from normfast.decoding.batch import Batch, Move, decode
from normfast.decoding.beam_loop import (
    BeamStrategy,
    BestBeams,
    SampledBeams,
    TokenScores,
    poll,
    search_beams,
)
from normfast.decoding.beams import BeamRules, BeamSearch
from normfast.hf.job import Job
from normfast.ops.filters import sampling_error
from normfast.ops.sample import sample

_LARGEST = torch.finfo(torch.float32).max


def run_sampling(job: Job, batch: Batch) -> dict[str, Tensor]:
    """Sample, or decode greedily, and return the fields of transformers' output."""
    config, sequences = job.config, job.prompts
    settings: dict[str, Any] = {"temperature": 0.0}
    if config.do_sample:
        settings = job.processors.pop_truncation() if job.scores is None else {}
    settings = {k: v.to(job.seeds.device) if torch.is_tensor(v) else v for k, v in settings.items()}
    per_row = [name for name, v in settings.items() if isinstance(v, Tensor) and v.dim()]
    going = torch.ones_like(job.seeds, dtype=torch.bool)
    # With no EOS there may be no pad, and transformers lets a stopped row write on.
    pads = any(hasattr(criterion, "eos_token_id") for criterion in job.criteria)
    pad_id = int((job.eos_ids or [0])[0] if config.pad_token_id is None else config.pad_token_id)
    any_padded = False  # each tensor op costs a small model's step a percent, so most are skipped

    def choose(step: int, logits: Tensor) -> Move | None:
        nonlocal sequences, going, any_padded
        if job.processors.rest or job.detailed:  # processors know rows by their place among all
            job.record_logits(logits)
            logits = job.process(sequences, batch.spread(logits).float())
            if not config.do_sample:
                logits = logits.clamp(max=_LARGEST)  # a processor may force a token with +inf
            logits = batch.select(logits)
        else:
            logits = job.process(sequences, logits)
        if any_padded:
            rows = batch.rows
            if logits.is_cpu and not going[rows].all():  # a finished row may have no token left
                logits, rows = logits[going[rows]], rows[going[rows]]
            own = settings | {name: settings[name][rows] for name in per_row}
            drawn = torch.zeros_like(job.seeds)
            drawn[rows] = sample(logits, **own, seeds=job.seeds[rows], step=step)
            drawn = drawn.where(going, 0)
            tokens = drawn.clamp(min=0).where(going, pad_id)
        else:
            own, drawn = settings, sample(logits, **settings, seeds=job.seeds, step=step)
            tokens = drawn if drawn.is_cpu else drawn.clamp(min=0)  # criteria may look a token up
        sequences = torch.cat([sequences, tokens[:, None]], 1)
        if job.streamer is not None and drawn.min() >= 0:
            job.streamer.put(tokens.cpu())
        going &= ~job.criteria(sequences, job.scores)
        goes_on, failed = poll(going, drawn)
        if failed:
            raise sampling_error(logits, int(drawn.argmin()), **own)
        any_padded = pads and goes_on < batch.size
        retires = any_padded and not job.keeps_rows
        return Move(tokens, going if retires else None) if goes_on else None

    if job.streamer is not None:
        job.streamer.put(sequences.cpu())
    decode(batch, choose)
    if job.streamer is not None:
        job.streamer.end()
    return {"sequences": sequences}


def run_beams(job: Job, batch: Batch, strategy: BeamStrategy | None) -> dict[str, Tensor]:
    """Search with `strategy`, or as transformers would, and return the fields of its output."""
    config, eos_ids = job.config, job.eos_ids
    rules = BeamRules(
        beams=config.num_beams,
        max_new_tokens=config.max_length - job.prompts.shape[1],
        length_penalty=config.length_penalty,
        early_stopping=config.early_stopping,
        pad_id=int(config.pad_token_id or eos_ids[0]) if eos_ids else -1,  # even for a pad of 0
    )
    search = BeamSearch(job.prompts[:: rules.beams], rules, job.seeds[:: rules.beams])
    needs_logprobs = job.processors.rest or job.scores is not None or config.do_sample

    def score(logits: Tensor) -> TokenScores:
        sequences = search.running.tokens.flatten(0, 1)
        job.record_logits(logits)
        if not needs_logprobs:
            return TokenScores(logits, banned=job.processors.banned(sequences.shape[1], logits))
        logprobs = logits.log_softmax(-1, dtype=torch.float32)
        return TokenScores(job.process(sequences, logprobs), normalize=False)

    strategy = strategy or (SampledBeams if config.do_sample else BestBeams)(len(eos_ids))
    search_beams(
        batch, search, strategy, score, lambda x: job.criteria(x, job.scores), not job.keeps_rows
    )
    if job.keeps_rows:  # for the cache that the caller will see
        batch.reorder(search.running.origins[..., -1].flatten())
    scores, tokens, origins = (x.flatten(0, 1) for x in search.results(config.num_return_sequences))
    fields = {"sequences": tokens, "beam_indices": origins.int()}
    return fields | {"sequences_scores": scores} if config.output_scores else fields
