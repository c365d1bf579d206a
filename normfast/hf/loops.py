"""Sampling and beam search as `generate` defines them, on the shared decoding loop."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from normfast.decoding.batch import Batch, Move, decode
from normfast.decoding.beams import BeamRules, BeamSearch
from normfast.hf.processors import Processors
from normfast.ops.beam_step import beam_step
from normfast.ops.filters import sampling_fault
from normfast.ops.reference import beam_fault
from normfast.ops.sample import sample

_LARGEST = torch.finfo(torch.float32).max


@dataclass(kw_only=True)
class Job:
    """A call as transformers has prepared it, with a row for each sample or beam."""

    config: Any
    prompts: Tensor  # [R, T], padded
    processors: Processors
    criteria: Any
    seeds: Tensor  # [R]
    streamer: Any
    scores: tuple[Tensor, ...] | None = field(init=False)
    logits: tuple[Tensor, ...] | None = field(init=False)

    def __post_init__(self) -> None:
        # On a CPU a finished row leaves the batch, unless its scores or its cache are returned.
        self.detailed = bool(self.config.return_dict_in_generate)
        self.scores = () if self.detailed and self.config.output_scores else None
        self.logits = () if self.detailed and self.config.output_logits else None

    @property
    def eos_ids(self) -> list[int]:
        ids = self.config.eos_token_id
        return [] if ids is None else torch.as_tensor(ids).flatten().tolist()

    def spread(self, rows: Tensor, logits: Tensor) -> Tensor:
        """[R, V], with zeros for the rows that have left: processors know rows by their place."""
        if self.logits is not None:
            self.logits += (logits.to(torch.float32, copy=True),)
        if len(rows) == len(self.prompts):
            return logits
        return logits.new_zeros(len(self.prompts), logits.shape[1]).index_copy_(0, rows, logits)

    def process(self, sequences: Tensor, scores: Tensor) -> Tensor:
        scores = self.processors(sequences, scores)
        if self.scores is not None:
            self.scores += (scores,)
        return scores


Loop = Callable[[Job, Batch], dict[str, Any]]


def _poll(going: Tensor, tokens: Tensor) -> list[bool]:
    """A step's one wait for the device: whether any row goes on, and whether any token is -1."""
    return torch.stack([going.any(), (tokens < 0).any()]).tolist()


def run_sampling(job: Job, batch: Batch) -> dict[str, Any]:
    """Greedy decoding too. Returns the fields of transformers' output."""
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

    def choose(step: int, rows: Tensor, logits: Tensor) -> Move | None:
        nonlocal sequences, going
        if job.processors.rest or job.detailed:
            logits = job.process(sequences, job.spread(rows, logits).float())
            if pads and not batch.static:
                rows = going.nonzero()[:, 0]
            logits = logits.index_select(0, rows)
            if not config.do_sample:
                logits.clamp_(max=_LARGEST)  # a processor may force a token with +inf
        else:
            logits = job.process(sequences, logits)
        own = settings | {name: settings[name][rows] for name in per_row}
        drawn = torch.zeros_like(job.seeds)
        drawn[rows] = sample(logits, **own, seeds=job.seeds[rows], step=step)
        tokens = drawn.clamp(min=0)  # criteria may look a token up
        if pads:
            drawn, tokens = drawn.where(going, 0), tokens.where(going, pad_id)
        sequences = torch.cat([sequences, tokens[:, None]], 1)
        if job.streamer is not None and drawn.min() >= 0:
            job.streamer.put(tokens.cpu())
        going &= ~job.criteria(sequences, job.scores)
        goes_on, failed = _poll(going, drawn)
        if failed:
            raise sampling_fault(logits, int(drawn.argmin()), **own)
        if not batch.static:
            rows = (going | (job.detailed or not pads)).nonzero()[:, 0]
        return Move(rows, tokens[rows]) if goes_on else None

    if job.streamer is not None:
        job.streamer.put(sequences.cpu())
    decode(batch, choose)
    if job.streamer is not None:
        job.streamer.end()
    return {"sequences": sequences}


def _draw_candidates(
    totals: Tensor, count: int, seeds: Tensor, step: int
) -> tuple[Tensor, Tensor, Tensor]:
    """As `beam_step`, but drawn without replacement from the softmax of [B, K, V] `totals`."""
    flat, vocab = totals.flatten(1), totals.shape[2]
    left, drawn = flat.clamp(min=-_LARGEST), []  # so that something is always left to draw
    for i in range(count):
        drawn.append(sample(left, seeds=seeds, step=step * count + i)[:, None])
        left.scatter_(1, drawn[-1].clamp(min=0), -torch.inf)
    places = torch.cat(drawn, 1).clamp(min=0)
    scores, order = flat.gather(1, places).sort(descending=True, stable=True)
    places = places.gather(1, order)
    return scores, places // vocab, (places % vocab).where(drawn[0] >= 0, -1)


def start_search(job: Job) -> BeamSearch:
    config, eos_ids = job.config, job.eos_ids
    rules = BeamRules(
        beams=config.num_beams,
        max_new_tokens=config.max_length - job.prompts.shape[1],
        length_penalty=config.length_penalty,
        early_stopping=config.early_stopping,
        pad_id=int(config.pad_token_id or eos_ids[0]) if eos_ids else -1,  # even for a pad of 0
    )
    return BeamSearch(job.prompts[:: rules.beams], rules)


def run_beams(job: Job, batch: Batch) -> dict[str, Any]:
    """Beam sampling too. Returns the fields of transformers' output."""
    config, beams, search = job.config, job.config.num_beams, start_search(job)
    count = max(2, 1 + len(job.eos_ids)) * beams  # enough that `beams` of them are no EOS

    def choose(step: int, rows: Tensor, logits: Tensor) -> Move | None:
        running, logits = search.running, job.spread(rows, logits)
        shape = (*running.scores.shape, -1)
        fused = not (job.processors.rest or job.scores is not None or config.do_sample)
        if fused:
            scores = logits.view(shape)
            banned = job.processors.banned(running.tokens.shape[-1], logits)
            best = beam_step(scores, running.scores, count, banned=banned)
        else:
            logprobs = logits.log_softmax(-1, dtype=torch.float32)
            scores = job.process(running.tokens.flatten(0, 1), logprobs).reshape(shape)
            if config.do_sample:
                totals = scores + running.scores[..., None]
                best = _draw_candidates(totals, count, job.seeds[::beams], step)
            else:
                best = beam_step(scores, running.scores, count, normalize=False)
        candidates = search.extend(best[0], best[1], best[2].clamp(min=0))
        ended = job.criteria(candidates.tokens.flatten(0, 1), job.scores)
        search.settle(candidates, ended.view(-1, count))
        return next_move(
            job, batch, search, best[2], lambda: beam_fault(scores, running.scores, fused)
        )

    decode(batch, choose)
    return search_results(job, batch, search)


def next_move(
    job: Job, batch: Batch, search: BeamSearch, tokens: Tensor, fault: Callable[[], Exception]
) -> Move | None:
    """After a step whose candidates had these `tokens`."""
    goes_on, failed = _poll(search.open, tokens)
    if failed:
        raise fault()
    stays = slice(None) if batch.static or job.detailed else search.open
    return search.move(stays) if goes_on else None


def search_results(job: Job, batch: Batch, search: BeamSearch) -> dict[str, Any]:
    config = job.config
    batch.cache.table = batch.cache.table[search.running.origins[..., -1].flatten()]
    scores, tokens, origins = (x.flatten(0, 1) for x in search.results(config.num_return_sequences))
    return {
        "sequences": tokens,
        "sequences_scores": scores if config.output_scores else None,
        "beam_indices": origins.int(),
    }
