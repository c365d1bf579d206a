"""Each kernel's reference implementation in plain torch, which is also the last back end tried."""

import itertools
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from normfast.ops.blocks import Blocks, Buffers, RunBlocks
from normfast.ops.filters import Filters, flaw
from normfast.ops.library import widest_float
from normfast.ops.philox import exponentials, race_words
from normfast.ops.quantized import Weight
from normfast.ops.reference_blocks import product, run_blocks

CHUNK = 256  # csrc's kChunk


class Scoring(NamedTuple):
    """How attention turns a query and a key into a score."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    bias: Tensor | None = None  # [H, L], for each head and place in the row


def share_a_dtype(*tensors: Any) -> bool:
    return len({tensor.dtype for tensor in tensors if tensor is not None}) == 1


def _invalid_beams(logits: Tensor, beam_scores: Tensor, normalize: bool) -> Tensor:
    top = logits.amax(-1)
    return ~((top.isfinite() if normalize else top < torch.inf) & (beam_scores < torch.inf))


def beam_error(logits: Tensor, beam_scores: Tensor, normalize: bool) -> ValueError:
    """Return the error that says why the first invalid beam cannot be ranked."""
    index = int(_invalid_beams(logits, beam_scores, normalize).byte().argmax())
    row, beam = divmod(index, logits.shape[1])
    if not (score := float(beam_scores[row, beam])) < torch.inf:
        return ValueError(f"row {row}, beam {beam} of beam_scores is {score}")
    return ValueError(f"row {row}, beam {beam} of the logits has {flaw(logits[row, beam])}")


def _prepare(logits: Tensor, filters: Filters) -> tuple[Tensor, Tensor, Tensor]:
    """Return wide logits, the settings and each row's validity, with bad rows made harmless."""
    valid = filters.valid(logits)
    if logits.is_cpu and not valid.all():  # elsewhere, raising would cost a sync
        raise filters.error(logits, int(valid.byte().argmin()))
    wide = logits.to(widest_float(logits.device))
    return wide.where(valid[:, None], 0), filters.table(logits).where(valid[:, None], 0), valid


def _truncate(logits: Tensor, table: Tensor, at_least: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return each token's rank, whether it passes top-k and min-p, and also top-p."""
    vocab = logits.shape[1]
    temperature, top_k, top_p, min_p = table.T[..., None]
    top_p = top_p.where(temperature > 0, 0)
    temperature = temperature.where(temperature > 0, 1)
    ranked, order = logits.sort(descending=True, stable=True)
    place = torch.arange(vocab, device=logits.device).expand_as(order)

    k = top_k.where(top_k > 0, vocab).clamp(min(at_least, vocab), vocab).long()
    pool = (ranked >= ranked.gather(1, k - 1)) & ranked.isfinite()
    mass = ((ranked - ranked[:, :1]) / temperature).exp() * pool
    above = functional.pad(mass.cumsum(-1), (1, 0))
    nucleus = (above[:, :-1] < top_p * above[:, -1:]) | (top_p == 1)
    field = pool & (ranked >= ranked[:, :1] + temperature * min_p.log())
    kept = field & nucleus | pool & (place < at_least)

    rank = torch.empty_like(order).scatter_(1, order, place)
    return rank, field.gather(1, rank), kept.gather(1, rank)


def _draw(mass: Tensor, seeds: Tensor, step: Tensor, attempt: int) -> Tensor:
    """Draw a token in proportion to `mass`, by a race among chunks and one within the winner."""

    def race(weights: Tensor, number: int) -> Tensor:
        words = race_words(seeds, step, number, weights.shape[1])
        return (weights / exponentials(words)).argmax(-1)

    chunks = functional.pad(mass, (0, -mass.shape[1] % CHUNK)).unflatten(1, (-1, CHUNK))
    chunk = race(chunks.sum(-1), 2 * attempt)
    rows = torch.arange(len(mass), device=mass.device)
    return chunk * CHUNK + race(chunks[rows, chunk], 2 * attempt + 1)


def capped(logits: Tensor, softcap: float) -> Tensor:
    """Return softcap * tanh(logits / softcap), unless that is 0. A -inf stays, as a ban."""
    if not softcap:
        return logits
    return logits.where(logits == -torch.inf, softcap * (logits / softcap).tanh())


def span_tokens(lengths: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Return the row of each of the rows' last `counts` tokens, and that row's length up to it."""
    rows = torch.repeat_interleave(counts)
    later = counts.cumsum(0)[rows] - 1 - torch.arange(len(rows), device=rows.device)
    return rows, lengths[rows] - later


class Reference:
    """Also the interface of a back end. Arguments have been checked, and carry no autograd."""

    name = "reference"

    def describe(self) -> dict[str, str]:
        return {"back end": self.name, "threads": str(torch.get_num_threads())}

    def sample(
        self, logits: Tensor, filters: Filters, seeds: Tensor, step: int | Tensor, logprobs: bool
    ) -> tuple[Tensor, Tensor]:
        """Return [B] tokens, and their log-probabilities or else an empty tensor."""
        logits, table, valid = _prepare(logits, filters)
        rank, field, kept = _truncate(logits, table, 1)
        temperature = table[:, :1]
        scaled = (logits - logits.amax(-1, keepdim=True)) / temperature.where(temperature > 0, 1)
        mass, step = scaled.exp(), torch.as_tensor(step, device=logits.device)
        tokens = torch.zeros_like(seeds)
        pending = torch.ones_like(valid)
        for attempt in itertools.count():
            tokens = _draw(mass * field, seeds, step, attempt).where(pending, tokens)
            pending = ~kept.gather(1, tokens[:, None])[:, 0]
            if not pending.any():
                break
            field = rank < rank.gather(1, tokens[:, None])
        chosen = scaled.log_softmax(-1).gather(1, tokens[:, None]).where(temperature > 0, 0)[:, 0]
        chosen = chosen.where(valid, torch.nan).float()
        return tokens.where(valid, -1), chosen if logprobs else chosen.new_empty(0)

    def filter_logits(self, logits: Tensor, filters: Filters, at_least: int) -> Tensor:
        wide, table, valid = _prepare(logits, filters)
        _, _, kept = _truncate(wide, table, at_least)
        single, largest = torch.finfo(torch.float32), torch.finfo(logits.dtype).max
        divisor = table[:, :1].where(table[:, :1] > 0, 1).clamp(single.tiny, single.max).float()
        scaled = (logits.float() / divisor).clamp(-largest, largest).to(logits.dtype)
        return scaled.where(kept, -torch.inf).where(valid[:, None], torch.nan).contiguous()

    def beam_step(
        self, logits: Tensor, beam_scores: Tensor, count: int, normalize: bool, banned: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the best [B, count] scores, beams and tokens, from [B, K, V] logits."""
        valid, vocab = ~_invalid_beams(logits, beam_scores, normalize), logits.shape[2]
        if logits.is_cpu and not valid.all():
            raise beam_error(logits, beam_scores, normalize)
        wide = logits.to(widest_float(logits.device))
        totals = (wide.log_softmax(-1) if normalize else wide) + beam_scores[..., None]
        is_banned = torch.isin(torch.arange(vocab, device=logits.device), banned)
        totals = totals.masked_fill(is_banned, -torch.inf).flatten(1)
        scores, order = (x[:, :count] for x in totals.sort(descending=True, stable=True))
        valid = valid.all(-1, keepdim=True)
        return (
            scores.float().where(valid, torch.nan),
            order // vocab,
            (order % vocab).where(valid, -1),
        )

    def cross_entropy(
        self, logits: Tensor, targets: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        """Return [N] losses, and [N, 2] of each row's maximum and log-sum.

        A target of -1 skips a row.
        """
        live = targets[:, None] >= 0
        top = logits.amax(-1, keepdim=True).float()
        scaled = (logits - top) / temperature
        log_sum = scaled.exp().sum(-1, keepdim=True).log()
        losses = log_sum - scaled.gather(1, targets[:, None].clamp(min=0))
        return losses.where(live, 0)[:, 0], torch.cat([top, log_sum], 1).where(live, 0)

    def cross_entropy_backward(
        self,
        logits: Tensor,
        targets: Tensor,
        normalizers: Tensor,
        scales: Tensor,
        temperature: float,
        out: Tensor | None = None,
    ) -> Tensor:
        """Return the gradient of (scales * losses).sum().

        `out` has dense rows; it may be `logits`.
        """
        top, log_sum = normalizers.T[..., None]
        grad = ((logits - top) / temperature - log_sum).exp()
        grad.scatter_add_(1, targets[:, None].clamp(min=0), torch.full_like(top, -1))
        live = (targets >= 0) & (scales != 0)
        grad = (grad * (scales / temperature)[:, None]).where(live[:, None], 0)
        return (logits.new_empty(logits.shape) if out is None else out).copy_(grad)

    def cross_entropy_into_grad(
        self, logits: Tensor, targets: Tensor, scales: Tensor, temperature: float
    ) -> Tensor:
        """Run both passes at once: return the losses, and leave the gradient in `logits`."""
        losses, normalizers = self.cross_entropy(logits, targets, temperature)
        self.cross_entropy_backward(logits, targets, normalizers, scales, temperature, logits)
        return losses

    def cross_entropy_and_entropy(
        self,
        logits: Tensor,
        targets: Tensor,
        temperature: float,
        softcap: float,
        scales: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return [N] losses and entropies of the logits, which are capped unless `softcap` is 0.

        Given the [2, N] gradients of the two, it leaves the logits' gradient in their place.
        """
        scores, live = capped(logits.float(), softcap), targets >= 0
        logprobs, chosen = (scores / temperature).log_softmax(-1), targets[:, None].clamp(min=0)
        losses, finite = -logprobs.gather(1, chosen)[:, 0], logprobs.clamp(min=-1e4)
        entropies = -(logprobs.exp() * finite).sum(-1)
        if scales is not None:
            of_loss, of_entropy = scales[..., None] / temperature
            grad = logprobs.exp() * (of_loss - of_entropy * (finite + entropies[:, None]))
            grad.scatter_add_(1, chosen, -of_loss)
            if softcap:
                grad *= (1 - (scores / softcap) ** 2).clamp(min=0)
            logits.copy_(grad.where((live & scales.any(0))[:, None], 0))
        return losses.where(live, 0), entropies.where(live, 0)

    def empty(self, like: Tensor, rows: int, cols: int) -> Tensor:
        """Return an uninitialised matrix that may be large."""
        return like.new_empty(rows, cols)

    def prefers_torch(self, weight: Weight, rows: int) -> bool:
        """Whether this back end has a product of its own, and torch's is faster at this size."""
        return False

    def linear(
        self, x: Tensor, weight: Weight, bias: Tensor | None, out: Tensor | None = None
    ) -> Tensor:
        """Multiply [M, K] x by an [N, K] weight, with sums in fp32.

        The bias is [N], or is [M, N] and may be `out`. The dtypes may differ, and without `out` the
        result has x's. A bf16 weight meets x rounded to bf16, and a quantised one x in 8 bits.
        """
        if not (isinstance(weight, Tensor) and share_a_dtype(x, weight, bias, out)):
            result = product(x, weight, bias)
            return result.to(x.dtype) if out is None else out.copy_(result)
        if bias is None:
            return torch.mm(x, weight.T, out=out)
        return torch.addmm(bias, x, weight.T, out=out)

    def attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        slots: Tensor,
        lengths: Tensor,
        scoring: Scoring,
    ) -> Tensor:
        """Attend from row r of [R, H, D] queries to slots[r, :lengths[r]] of the KV cache."""
        scale, window, softcap, bias = scoring
        behind = lengths[:, None] - torch.arange(slots.shape[1], device=slots.device)
        visible = (behind > 0) & (behind <= (window or slots.shape[1]))
        slots = slots.where(visible, slots[:, :1])  # an unused slot may hold a NaN
        grouped = queries.to(keys.dtype).unflatten(1, (keys.shape[1], -1))
        scores = torch.einsum("rkgd,rlkd->rkgl", grouped, keys[slots]).float() * scale
        if softcap:
            scores = softcap * (scores / softcap).tanh()
        if bias is not None:
            scores += bias.unflatten(0, (keys.shape[1], -1))
        weights = scores.where(visible[:, None, None], -torch.inf).softmax(-1).to(values.dtype)
        return torch.einsum("rkgl,rlkd->rkgd", weights, values[slots]).flatten(1, 2)

    def prefers_span_attention(self, dtype: torch.dtype, most: int) -> bool:
        """Whether `span_attention` is faster than gathering the keys for torch's attention.

        No row has more than `most` new tokens.
        """
        return False

    def span_attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        slots: Tensor,
        lengths: Tensor,
        counts: Tensor,
        scoring: Scoring,
        most: int | None = None,
    ) -> Tensor:
        """Do `attention` for the last counts[r] tokens of each row, whose queries are in order."""
        # Each token gathers its row's keys, so they are taken a step's worth at a time.
        parts = (x.split(len(counts)) for x in (queries, *span_tokens(lengths, counts)))
        return torch.cat(
            [
                self.attention(own, keys, values, slots[rows], ends, scoring)
                for own, rows, ends in zip(*parts, strict=True)
            ]
        )

    def bind_blocks(self, model: Blocks, buffers: Buffers) -> RunBlocks:
        """Return the function that runs these blocks. It sees later changes to their tensors."""
        return partial(run_blocks, model, buffers)
