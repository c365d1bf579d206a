"""Temperature, top-k, top-p and min-p: drawing a token, or masking the logits."""

import operator
from collections.abc import Sequence
from typing import Literal, overload

import torch
from torch import Tensor

from normfast.arguments import require_integer
from normfast.ops import backend
from normfast.ops.filters import Filters, Setting, make_filters
from normfast.ops.fused import dense
from normfast.ops.library import (
    define,
    require_floats,
    require_integers,
    require_shape,
    require_vocab,
)

_INT64 = torch.iinfo(torch.int64)


def _sample_kernel(
    logits: Tensor,
    shared: Sequence[float],
    per_row: Tensor | None,
    seeds: Tensor,
    step: int,
    device_step: Tensor | None,
    logprobs: bool,
) -> tuple[Tensor, Tensor]:
    at = step if device_step is None else device_step
    return backend.select(logits.device).sample(
        logits, Filters(shared, dense(per_row)), seeds, at, logprobs
    )


def _sample_fake(logits: Tensor, *arguments: object) -> tuple[Tensor, Tensor]:
    rows, logprobs = logits.shape[0], arguments[-1]
    tokens = logits.new_empty(rows, dtype=torch.int64)
    return tokens, logits.new_empty(rows if logprobs else 0, dtype=torch.float32)


def _filter_kernel(
    logits: Tensor, shared: Sequence[float], per_row: Tensor | None, at_least: int
) -> Tensor:
    return backend.select(logits.device).filter_logits(
        logits, Filters(shared, dense(per_row)), at_least
    )


# The seeds are an input, so the op is pure, and a compiled graph is as random as they are.
_sample = define(
    "sample(Tensor logits, float[] shared, Tensor? per_row, Tensor seeds, SymInt step, "
    "Tensor? device_step, bool logprobs) -> (Tensor, Tensor)",
    _sample_kernel,
    _sample_fake,
)
_filter_logits = define(
    "filter_logits(Tensor logits, float[] shared, Tensor? per_row, int at_least) -> Tensor",
    _filter_kernel,
    lambda logits, *_: logits.new_empty(logits.shape),
)


def _checked(logits: Tensor) -> Tensor:
    require_floats("logits", logits)
    if logits.dim() != 2:
        raise ValueError(
            f"logits must be [B, V], got {list(logits.shape)}; for a model's output, pass [:, -1]"
        )
    require_vocab(logits.shape[1])
    return logits.detach() if logits.requires_grad else logits


def _row_seeds(logits: Tensor, generator: torch.Generator | None, seeds: Tensor | None) -> Tensor:
    rows, device = logits.shape[:1], logits.device
    if seeds is None and generator is None:
        return torch.randint(_INT64.max, rows, device=device)
    if seeds is None:
        assert generator is not None
        seeds = torch.randint(_INT64.max, rows, generator=generator, device=generator.device)
    elif generator is not None:
        raise ValueError("pass generator or seeds, not both")
    require_integers("seeds", seeds)
    require_shape("seeds", seeds, rows)
    return seeds.to(device, torch.int64)


@overload
def sample(
    logits: Tensor,
    *,
    temperature: Setting = ...,
    top_k: int | Tensor = ...,
    top_p: Setting = ...,
    min_p: Setting = ...,
    generator: torch.Generator | None = ...,
    seeds: Tensor | None = ...,
    step: int | Tensor = ...,
    return_logprobs: Literal[False] = ...,
) -> Tensor: ...


@overload
def sample(
    logits: Tensor,
    *,
    temperature: Setting = ...,
    top_k: int | Tensor = ...,
    top_p: Setting = ...,
    min_p: Setting = ...,
    generator: torch.Generator | None = ...,
    seeds: Tensor | None = ...,
    step: int | Tensor = ...,
    return_logprobs: Literal[True],
) -> tuple[Tensor, Tensor]: ...


def sample(
    logits: Tensor,
    *,
    temperature: Setting = 1.0,
    top_k: int | Tensor = 0,
    top_p: Setting = 1.0,
    min_p: Setting = 0.0,
    generator: torch.Generator | None = None,
    seeds: Tensor | None = None,
    step: int | Tensor = 0,
    return_logprobs: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Draw one token for each row, from exactly the set that `filter_logits` keeps.

    Args:
        logits: [B, V] in fp32, fp16 or bf16, with any strides.
        temperature, top_k, top_p, min_p: as for `filter_logits`.
        generator: the source of the rows' seeds; torch's default generator if None.
        seeds: [B] integers. A row's token then depends only on its logits, settings, seed and step.
        step: an integer or a one-element tensor, to draw afresh from the same seeds.
        return_logprobs: also return each token's log-probability, in fp32, after temperature and
            before truncation. It is 0 for a greedy row.

    Returns:
        int64 [B]. A row with a NaN, a +inf or only -inf is a ValueError on CPU, and -1 elsewhere.

    Example:
        ```python
        tokens = normfast.sample(torch.randn(4, 1000), top_k=50, top_p=0.95)
        ```
    """
    logits = _checked(logits)
    shared, per_row = make_filters(logits, temperature, top_k, top_p, min_p)
    device_step = None
    if not isinstance(step, int) and isinstance(step, Tensor):
        require_integers("step", step)
        if step.numel() != 1:
            raise ValueError(f"step must have one element, got shape {list(step.shape)}")
        device_step = step.to(logits.device, torch.int64).reshape(())
        step = 0
    elif not 0 <= (step if isinstance(step, int) else operator.index(step)) <= _INT64.max:
        raise ValueError(f"step must be between 0 and 2**63 - 1, got {step}")
    seeds = _row_seeds(logits, generator, seeds)
    tokens, logprobs = _sample(logits, shared, per_row, seeds, step, device_step, return_logprobs)
    return (tokens, logprobs) if return_logprobs else tokens


def filter_logits(
    logits: Tensor,
    *,
    temperature: Setting = 1.0,
    top_k: int | Tensor = 0,
    top_p: Setting = 1.0,
    min_p: Setting = 0.0,
    min_tokens_to_keep: int = 1,
) -> Tensor:
    """Apply temperature, top-k, top-p and min-p to logits, with no sort.

    Each setting is a number or a [B] tensor. They apply in this order, each to what the last left.

    Args:
        logits: [B, V] in fp32, fp16 or bf16, with any strides.
        temperature: 0 is greedy: it keeps the best token, the lowest id among equals, unscaled.
        top_k: keep the k best and all that tie with the last. 0, or V and up, keeps all.
        top_p: keep the fewest tokens whose mass reaches p, lower ids first among equals.
        min_p: keep the tokens that are at least this many times as likely as the best.
        min_tokens_to_keep: no filter leaves fewer, if that many are finite.

    Returns:
        `logits / temperature` in the logits' dtype, with -inf at each dropped token. It has no
        gradient.

    Example:
        ```python
        masked = normfast.filter_logits(torch.randn(4, 1000), top_p=0.9)
        ```
    """
    logits = _checked(logits)
    require_integer("min_tokens_to_keep", min_tokens_to_keep, 1)
    shared, per_row = make_filters(logits, temperature, top_k, top_p, min_p)
    filtered: Tensor = _filter_logits(logits, shared, per_row, min(min_tokens_to_keep, _INT64.max))
    return filtered
