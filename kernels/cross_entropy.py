"""Cross-entropy and its scaled gradient, a program to a row.

The forward pass is one read of the logits, by online softmax, and the backward pass one read and
one write, which may be over the logits. The entropy takes one more read, and a cap needs it.
"""

import triton
import triton.language as tl

from normfast._kernels.convert import FLT_MAX, INF, softmax_scale, store_rounded, wide
from normfast._kernels.ranking import read


@triton.jit
def read_capped(row: tl.tuple, ids: tl.tensor, mask: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    """As `read`, with softcap * tanh(x / softcap) unless that is 0 or None. A -inf stays."""
    x = read(row, ids, mask)
    if softcap is not None:
        capped = softcap * (2 * tl.sigmoid(2 * x / tl.where(softcap > 0, softcap, 1.0)) - 1)
        x = tl.where((softcap > 0) & (x != -INF), capped, x)
    return x


@triton.jit
def finite_logprobs(
    x: tl.tensor, top: tl.tensor, scale: tl.tensor, log_sum: tl.tensor
) -> tl.tensor:
    """That of a probability of 0 is finite, so that p * log p is 0."""
    logprobs = (x - top) * (scale * 0.6931471805599453) - log_sum
    return tl.where(logprobs < -1e4, -1e4, logprobs)


@triton.jit
def cross_entropy(
    logits: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    vocab: tl.tensor,
    targets: tl.tensor,
    temperature: tl.float64,
    normalizers: tl.tensor,
    losses: tl.tensor,
    scales: tl.tensor,
    grad: tl.tensor,
    grad_stride: tl.tensor,
    entropies: tl.tensor,
    entropy_scales: tl.tensor,
    softcap: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    r = tl.program_id(0).to(tl.int64)
    row, target = (logits + r * row_stride, col_stride, vocab), tl.load(targets + r)
    live, scale, lanes = target >= 0, softmax_scale(wide(temperature)), tl.arange(0, BLOCK)
    logit = read_capped(row, target, live, softcap).to(tl.float64)
    if losses is not None:
        top, total, first = tl.full([], -FLT_MAX, tl.float32), tl.zeros([BLOCK], tl.float32), 0
        while live & (first < vocab):
            x = read_capped(row, lanes + first, lanes + first < vocab, softcap)
            higher = tl.maximum(top, tl.max(x, 0))
            total = total * tl.exp2((top - higher) * scale) + tl.exp2((x - higher) * scale)
            top = higher
            first += BLOCK
        log_sum = tl.log(tl.sum(total, 0))
        tl.store(normalizers + 2 * r, tl.where(live, top, 0.0))
        tl.store(normalizers + 2 * r + 1, tl.where(live, log_sum, 0.0))
    else:
        top, log_sum = tl.load(normalizers + 2 * r), tl.load(normalizers + 2 * r + 1)
    logprob = (logit - top.to(tl.float64)) / wide(temperature) - log_sum.to(tl.float64)
    if losses is not None:
        tl.store(losses + r, tl.where(live, -logprob, 0.0).to(tl.float32))
    if entropies is not None:
        terms, summed = tl.zeros([BLOCK], tl.float32), 0
        while live & (summed < vocab):
            x = read_capped(row, lanes + summed, lanes + summed < vocab, softcap)
            own = finite_logprobs(x, top, scale, log_sum)
            terms -= tl.exp(own) * own
            summed += BLOCK
        entropy = tl.sum(terms, 0)
        tl.store(entropies + r, entropy)
    if grad is not None:
        tl.debug_barrier()  # every thread has read the target's logit
        weight = tl.load(scales + r).to(tl.float64) / wide(temperature)
        if entropies is not None:
            of_entropy = (tl.load(entropy_scales + r) / wide(temperature)).to(tl.float32)
            live &= (weight != 0) | (of_entropy != 0)
        else:
            live &= weight != 0
        factor = (weight * tl.exp(-log_sum.to(tl.float64))).to(tl.float32)
        at_target = (weight * (tl.exp(logprob) - 1)).to(tl.float32)
        done = 0
        while done < vocab:
            ids = lanes + done
            logit_block = read_capped(row, ids, ids < tl.where(live, vocab, 0), softcap)
            others = tl.exp2((logit_block - top) * scale) * factor
            result = tl.where(ids == target, at_target, others)
            if entropies is not None:
                logprobs = finite_logprobs(logit_block, top, scale, log_sum)
                result -= of_entropy * tl.exp(logprobs) * (logprobs + entropy)
                t = tl.where(softcap > 0, logit_block / tl.where(softcap > 0, softcap, 1.0), 0.0)
                result *= tl.maximum(1 - t * t, 0.0)
            store_rounded(grad + r * grad_stride + ids, tl.where(live, result, 0.0), ids < vocab)
            done += BLOCK
