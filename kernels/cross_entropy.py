"""Cross-entropy and its scaled gradient, a program to a row.

The forward pass is one read of the logits, by online softmax, and the backward pass one read and
one write, which may be over the logits.
"""

import triton
import triton.language as tl

from normfast._kernels.convert import FLT_MAX, softmax_scale, store_rounded, wide
from normfast._kernels.ranking import read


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
    BLOCK: tl.constexpr,
) -> None:
    r = tl.program_id(0).to(tl.int64)
    row, target = (logits + r * row_stride, col_stride, vocab), tl.load(targets + r)
    live, scale, lanes = target >= 0, softmax_scale(wide(temperature)), tl.arange(0, BLOCK)
    logit = read(row, target, live).to(tl.float64)
    if losses is not None:
        top, total, first = tl.full([], -FLT_MAX, tl.float32), tl.zeros([BLOCK], tl.float32), 0
        while live & (first < vocab):
            x = read(row, lanes + first, lanes + first < vocab)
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
    if grad is not None:
        tl.debug_barrier()  # every thread has read the target's logit
        weight = tl.load(scales + r).to(tl.float64) / wide(temperature)
        live &= weight != 0
        factor = (weight * tl.exp(-log_sum.to(tl.float64))).to(tl.float32)
        at_target = (weight * (tl.exp(logprob) - 1)).to(tl.float32)
        done = 0
        while done < vocab:
            ids = lanes + done
            others = tl.exp2((read(row, ids, live) - top) * scale) * factor
            result = tl.where(live, tl.where(ids == target, at_target, others), 0.0)
            store_rounded(grad + r * grad_stride + ids, result, ids < vocab)
            done += BLOCK
