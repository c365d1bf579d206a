"""Logits processors, with the common ones fused into normfast's kernels."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
import transformers as hf
from torch import Tensor

from normfast.ops.filters import Setting, make_filters
from normfast.ops.sample import filter_logits

# In the order that they apply. Each keeps its value in an attribute of its setting's name.
_WARPERS = {
    hf.TemperatureLogitsWarper: "temperature",
    hf.TopKLogitsWarper: "top_k",
    hf.TopPLogitsWarper: "top_p",
    hf.MinPLogitsWarper: "min_p",
}
SETTINGS = tuple(_WARPERS.values())
_BANS = (
    hf.MinLengthLogitsProcessor,
    hf.MinNewTokensLengthLogitsProcessor,
    hf.SuppressTokensLogitsProcessor,
)


class TruncationWarper(hf.LogitsProcessor):  # type: ignore[misc]
    """A logits processor for temperature, top-k, top-p and min-p, in one pass with no sort.

    Args:
        temperature, top_k, top_p, min_p, min_tokens_to_keep: as for `filter_logits`.

    Example:
        ```python
        processors = [normfast.TruncationWarper(top_p=0.9)]
        model.generate(**inputs, do_sample=True, top_k=0, logits_processor=processors)
        ```
    """

    def __init__(
        self,
        temperature: Setting = 1.0,
        top_k: int | Tensor = 0,
        top_p: Setting = 1.0,
        min_p: Setting = 0.0,
        min_tokens_to_keep: int = 1,
    ) -> None:
        values = (temperature, top_k, top_p, min_p)
        rows = max((value.numel() for value in values if isinstance(value, Tensor)), default=1)
        make_filters(torch.empty(rows, 1), *values)
        self.settings: dict[str, Any] = dict(zip(SETTINGS, values, strict=True))
        self.min_tokens_to_keep = min_tokens_to_keep

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return filter_logits(scores, **self.settings, min_tokens_to_keep=self.min_tokens_to_keep)


def _fuse(
    processors: Sequence[Any], per_row: Mapping[str, Tensor], given: Collection[Any]
) -> list[Any]:
    """Make one stage of each run of warpers that is in the kernel's order."""
    stages: list[Any] = []
    run: dict[str, Any] = {}
    for processor in processors:
        name = _WARPERS.get(type(processor))
        if name is None or getattr(processor, "filter_value", -torch.inf) != -torch.inf:
            stages.append(processor)
            run = {}
            continue
        value = getattr(processor, name)
        new: dict[str, Any] = {name: value if processor in given else per_row.get(name, value)}
        if name != "temperature":  # top-k has folded its own floor into k
            new["min_tokens_to_keep"] = getattr(processor, "min_tokens_to_keep", 1)
        in_order = run and not run.keys() & SETTINGS[SETTINGS.index(name) :]
        if in_order and all(run[key] == new[key] for key in run.keys() & new.keys()):
            stages.pop()
            new |= run
        stages.append(TruncationWarper(**(run := new)))
    return stages


def _read_ban(ban: Any) -> tuple[tuple[int, ...], float]:
    """Return the ids, and the length from which they are allowed."""
    if isinstance(ban, hf.SuppressTokensLogitsProcessor):
        ids, end = ban.suppress_tokens, torch.inf
    elif isinstance(ban, hf.MinLengthLogitsProcessor):
        ids, end = ban.eos_token_id, ban.min_length
    else:
        ids, end = ban.eos_token_id, ban.prompt_length_to_skip + ban.min_new_tokens
    return tuple(ids.flatten().tolist()), end


class Processors:
    """transformers' list as three parts: bans of a few tokens, any others, then a truncation.

    `per_row` replaces the values of the warpers that transformers made, and not of those `given`.
    """

    def __init__(
        self, listed: Sequence[Any], per_row: Mapping[str, Tensor], given: Collection[Any]
    ) -> None:
        stages = _fuse(listed, per_row, given)
        count = next((i for i, s in enumerate(stages) if type(s) not in _BANS), len(stages))
        self._bans = [_read_ban(stage) for stage in stages[:count]]
        self._banned: dict[object, Tensor] = {}
        self.rest = hf.LogitsProcessorList(stages[count:])

    @property
    def truncation(self) -> dict[str, Any]:
        """The settings of the last truncation among them, if any."""
        stages = [stage for stage in self.rest if type(stage) is TruncationWarper]
        return dict(stages[-1].settings) if stages else {}

    def pop_truncation(self) -> dict[str, Any]:
        """Take off a final truncation that the sampler can apply itself, and give its settings."""
        last = self.rest[-1] if self.rest else None
        if type(last) is TruncationWarper and last.min_tokens_to_keep == 1:
            return dict(self.rest.pop().settings)
        return {}

    def banned(self, length: int, logits: Tensor) -> Tensor:
        """Return the ids that may not follow `length` tokens."""
        active = tuple(ids for ids, end in self._bans if length < end)
        if active not in self._banned:  # seldom, since it copies to the device
            valid = [i for ids in active for i in ids if 0 <= i < logits.shape[-1]]
            self._banned[active] = logits.new_tensor(valid, dtype=torch.int64)
        return self._banned[active]

    def __call__(self, sequences: Tensor, scores: Tensor) -> Tensor:
        """Apply them all. `scores` is overwritten."""
        if (banned := self.banned(sequences.shape[1], scores)).numel():
            scores.index_fill_(1, banned, -torch.inf)
        return self.rest(sequences, scores) if self.rest else scores
