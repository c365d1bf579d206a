"""Each of a back end's ops on real inputs, with a few rows compared with the reference.

A function takes the back end and then the op's arguments, and returns the op's result or raises
`Mismatch`. An op that overwrites an input runs on a copy of those rows first.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from normfast.ops.filters import Filters
from normfast.ops.first_use import Inconclusive, Mismatch, require_close, some_rows
from normfast.ops.reference import Reference, Scoring, capped, span_tokens

_REFERENCE = Reference()
_DRAWS, _DRAWS_AFTER_A_TIE = 4, 16
_FP32_ERROR = 1e-6  # of a sum or an approximate function, in proportion to its terms
_LOGPROB_ERROR = 2e-4
_Rows = list[int] | slice


def _rows_of(matrix: Tensor) -> list[int]:
    if not len(matrix):
        raise Inconclusive
    return some_rows(len(matrix), matrix[0].numel())


def _close_calls(logits: Tensor, filters: Filters, rows: list[int]) -> Iterator[Filters]:
    """Yield the rows' settings, and then those with top-p and min-p nudged down and up."""
    table = filters.table(logits)[rows]
    for factor in (1, 1 - 1e-9, 1 + 1e-9):
        shares = table[:, 2:].where(table[:, 2:] >= 1, (factor * table[:, 2:]).clamp(max=1))
        yield Filters(filters.shared, torch.cat([table[:, :2], shares], 1))


def sample(
    kernels: Reference,
    logits: Tensor,
    filters: Filters,
    seeds: Tensor,
    step: int | Tensor,
    logprobs: bool,
) -> tuple[Tensor, Tensor]:
    """Rounding decides about one draw in a million, so it takes two that differ to fail.

    The further draws have seeds of their own, and use no generator.
    """
    rows, differing = _rows_of(logits), 0
    for draw in range(_DRAWS_AFTER_A_TIE):
        own_seeds = seeds ^ draw
        tokens, chosen = kernels.sample(logits, filters, own_seeds, step, logprobs)
        agrees = torch.zeros_like(tokens[rows], dtype=torch.bool)
        for nudged in _close_calls(logits, filters, rows):
            expected = _REFERENCE.sample(logits[rows], nudged, own_seeds[rows], step, logprobs)
            is_same = tokens[rows] == expected[0]
            if logprobs:
                is_same &= chosen[rows].isclose(expected[1], 1e-5, _LOGPROB_ERROR, equal_nan=True)
            if (agrees := agrees | is_same).all():
                break
        else:
            if (differing := differing + 1) == 2:
                raise Mismatch("sample")
            tokens[rows] = expected[0]
            if logprobs:
                chosen[rows] = expected[1]
        if not draw:
            result = tokens, chosen
        if draw + 1 == _DRAWS and not differing:
            break
    if (result[0][rows] < 0).all():
        raise Inconclusive
    return result


def filter_logits(kernels: Reference, logits: Tensor, filters: Filters, at_least: int) -> Tensor:
    rows, result = _rows_of(logits), kernels.filter_logits(logits, filters, at_least)
    ours, number = result[rows], torch.finfo(logits.dtype)
    agrees = torch.zeros_like(ours, dtype=torch.bool)
    for nudged in _close_calls(logits, filters, rows):
        expected = _REFERENCE.filter_logits(logits[rows], nudged, at_least)
        agrees |= ours.isclose(expected, 2 * number.eps, number.tiny, equal_nan=True)
        if agrees.all():
            if expected.isnan().all():
                raise Inconclusive
            return result
    raise Mismatch("filter_logits")


def beam_step(
    kernels: Reference,
    logits: Tensor,
    beam_scores: Tensor,
    count: int,
    normalize: bool,
    banned: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Near ties may come in either order, so each candidate has only to deserve its score."""
    rows, (_, width, vocab) = _rows_of(logits), logits.shape
    result = kernels.beam_step(logits, beam_scores, count, normalize, banned)
    (scores, beams, tokens), own, past = (x[rows] for x in result), logits[rows], beam_scores[rows]
    expected = _REFERENCE.beam_step(own, past, count, normalize, banned)[0]
    is_valid, is_ranked = ~expected.isnan(), expected.isfinite()
    is_inside = (beams >= 0) & (beams < width) & (tokens >= 0) & (tokens < vocab)
    if not is_inside.where(is_valid, tokens == -1).all():
        raise Mismatch("beam_step")
    totals = (own.double().log_softmax(-1) if normalize else own.double()) + past[..., None]
    places = (beams * vocab + tokens).where(is_valid, 0)
    deserved = totals.flatten(1).gather(1, places).float().where(is_ranked, expected)
    ordered = places.where(is_ranked, -1).sort().values
    repeats = (ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)
    is_banned = torch.isin(tokens, banned) & is_ranked
    found = torch.stack([scores, deserved])
    is_close = found.isclose(expected, _FP32_ERROR, _LOGPROB_ERROR, equal_nan=True)
    if repeats.any() or is_banned.any() or not is_close.all():
        raise Mismatch("beam_step")
    if not is_ranked.any():
        raise Inconclusive
    return result


def _copy_rows(logits: Tensor, rows: list[int]) -> Tensor:
    """Copy the rows with their alignment, by which a kernel chooses its loads."""
    vocab, shift = logits.shape[1], logits.storage_offset() % 16
    stride = vocab + (logits.stride(0) - vocab) % 16
    copy = logits.new_empty(shift + len(rows) * stride)[shift:].view(-1, stride)[:, :vocab]
    return copy.copy_(logits[rows])


def _loss(
    kernels: Reference,
    run: Callable[[Reference, Tensor, _Rows], Any],
    logits: Tensor,
    targets: Tensor,
    temperature: float,
    *,
    scales: Tensor | None = None,
    softcap: float = 0.0,
    overwrites: bool = False,
) -> Any:
    """Compare `run(kernels, logits, rows)`, where `logits` are those `rows` of all the logits.

    It returns tensors with a row for each. Given `scales`, the last is the gradient.
    """
    sizes = None if scales is None else torch.atleast_2d(scales).abs().sum(0) / temperature
    counts = targets >= 0 if sizes is None else (targets >= 0) & (sizes != 0)
    live, skipped = counts.nonzero()[:, 0], (~counts).nonzero()[:1, 0]
    rows = live[some_rows(len(live), logits.shape[1])].tolist() + skipped.tolist()
    if not rows:
        raise Inconclusive
    expected = list(run(_REFERENCE, logits[rows], rows))
    result = None if overwrites else run(kernels, logits, slice(None))
    ours = [x[rows] for x in result] if result else [*run(kernels, _copy_rows(logits, rows), rows)]
    error = _LOGPROB_ERROR + 10 * _FP32_ERROR * softcap / temperature
    if sizes is not None:  # each value of a gradient is as exact as its probability
        shares = (capped(logits[rows].float(), softcap) / temperature).softmax(-1).nan_to_num()
        shares.scatter_(1, targets[rows, None].clamp(min=0), 1.0)
        slack = 5 * error * sizes[rows, None] * shares
        require_close("the loss's gradient", ours.pop(), expected.pop(), slack)
    for found, wanted in zip(ours, expected, strict=True):
        slack = error + 10 * _FP32_ERROR * wanted.reshape(len(rows), -1).abs()
        require_close("the loss", found, wanted, slack)
    if not len(live):
        raise Inconclusive
    return result


def cross_entropy(kernels: Reference, logits: Tensor, targets: Tensor, temperature: float) -> Any:
    def run(own: Reference, x: Tensor, rows: _Rows) -> tuple[Tensor, ...]:
        return own.cross_entropy(x, targets[rows], temperature)

    return _loss(kernels, run, logits, targets, temperature)


def cross_entropy_backward(
    kernels: Reference,
    logits: Tensor,
    targets: Tensor,
    normalizers: Tensor,
    scales: Tensor,
    temperature: float,
    out: Tensor | None,
) -> Any:
    def run(own: Reference, x: Tensor, rows: _Rows) -> tuple[Tensor, ...]:
        inputs = x, targets[rows], normalizers[rows], scales[rows], temperature
        return (own.cross_entropy_backward(*inputs, None if out is None else x),)

    inputs = kernels, run, logits, targets, temperature
    if out is None:
        return _loss(*inputs, scales=scales)[0]
    _loss(*inputs, scales=scales, overwrites=True)
    return kernels.cross_entropy_backward(logits, targets, normalizers, scales, temperature, out)


def cross_entropy_into_grad(
    kernels: Reference, logits: Tensor, targets: Tensor, scales: Tensor, temperature: float
) -> Tensor:
    def run(own: Reference, x: Tensor, rows: _Rows) -> tuple[Tensor, ...]:
        return own.cross_entropy_into_grad(x, targets[rows], scales[rows], temperature), x

    _loss(kernels, run, logits, targets, temperature, scales=scales, overwrites=True)
    return kernels.cross_entropy_into_grad(logits, targets, scales, temperature)


def cross_entropy_and_entropy(
    kernels: Reference,
    logits: Tensor,
    targets: Tensor,
    temperature: float,
    softcap: float,
    scales: Tensor | None,
) -> Any:
    def run(own: Reference, x: Tensor, rows: _Rows) -> tuple[Tensor, ...]:
        inputs = x, targets[rows], temperature, softcap
        if scales is None:
            return own.cross_entropy_and_entropy(*inputs)
        return *own.cross_entropy_and_entropy(*inputs, scales[:, rows]), x

    inputs = kernels, run, logits, targets, temperature
    if scales is None:
        return _loss(*inputs, softcap=softcap)
    _loss(*inputs, scales=scales, softcap=softcap, overwrites=True)
    return kernels.cross_entropy_and_entropy(logits, targets, temperature, softcap, scales)


def _compare_attention(
    result: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    rows: Tensor,
    lengths: Tensor,
    scoring: Scoring,
) -> Tensor:
    """Token i sees slots[rows[i], :lengths[i]].

    The reference takes one row's keys of one head at a time, in fp64, which neither TF32 nor
    autocast changes.
    """
    tokens, group = _rows_of(queries), queries.shape[1] // keys.shape[1]
    ours, expected, slack = [], [], []
    for token in tokens:
        length = lengths[token : token + 1]
        seen = slots[rows[token], : int(length)]
        places = torch.arange(len(seen), device=seen.device)[None]
        for head in range(keys.shape[1]):
            heads = slice(head * group, (head + 1) * group)
            q = queries[token : token + 1, heads].double()
            k, v = (x[:, head : head + 1][seen].double() for x in (keys, values))
            bias = None if scoring.bias is None else scoring.bias[heads, : len(seen)]
            ours.append(result[token, heads].flatten())
            own = _REFERENCE.attention(q, k, v, places, length, scoring._replace(bias=bias))
            expected.append(own.flatten())
            # Some models' scores are in the thousands, and their rounding then shows in the result.
            largest = q.norm(dim=-1).amax() * k.norm(dim=-1).amax() * scoring.scale
            slack.append(_FP32_ERROR * (100 + largest + (scoring.softcap or 0)) * v.abs().amax())
    require_close(
        "attention", torch.stack(ours), torch.stack(expected), torch.stack(slack)[:, None]
    )
    if (lengths[tokens] == 1).all():
        raise Inconclusive
    return result


def attention(
    kernels: Reference,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    lengths: Tensor,
    scoring: Scoring,
) -> Tensor:
    result = kernels.attention(queries, keys, values, slots, lengths, scoring)
    rows = torch.arange(len(queries), device=queries.device)
    return _compare_attention(result, queries, keys, values, slots, rows, lengths, scoring)


def span_attention(
    kernels: Reference,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    lengths: Tensor,
    counts: Tensor,
    scoring: Scoring,
    most: int | None,
) -> Tensor:
    result = kernels.span_attention(queries, keys, values, slots, lengths, counts, scoring, most)
    rows, ends = span_tokens(lengths, counts)
    return _compare_attention(result, queries, keys, values, slots, rows, ends, scoring)
