"""Reading completions again, in one differentiable pass, to score the tokens that they chose."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from normfast.decoding.cache import Span
from normfast.decoding.decoder import Decoder
from normfast.decoding.layouts import Extend
from normfast.decoding.packed import PackedModel, in_layout
from normfast.models.shallow_copy import replaced
from normfast.models.structure import find_blocks, fixed_rotation_length

Rows = Sequence[Sequence[int]]
_MOST_PADDING = 0.25  # of a padded batch's tokens


class Replay(Protocol):
    """Rows of a prompt and a completion, whose completions have T tokens in all."""

    model: Any  # what `run` calls
    targets: Tensor  # [T]

    def run(self, head: nn.Module | None) -> Tensor:
        """Return the [T, V] logits that predict the targets, or the [T, H] inputs of `head`."""

    def bind(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a block's `forward` as `run` does, for when the backward pass needs it again."""


class _HeadReached(Exception):
    """Ends a forward pass before it makes the logits."""


def _up_to(head: nn.Module | None, logits: Callable[[], Tensor]) -> Tensor:
    """Return the logits, or stop their forward pass at `head` and return its inputs."""
    found: list[Tensor] = []

    def stop(states: Tensor) -> None:
        found.append(states)
        raise _HeadReached

    with replaced({} if head is None else {head: stop}), suppress(_HeadReached):
        found.append(logits())
    return found.pop()


class PackedReplay:
    """Has no padding, and reads a prompt once for all the rows that share it.

    Args:
        kept: the [S, H] states that `model.keep_output` stored, and the rows' table of slots.
            With them, the blocks below do not run again.
    """

    def __init__(
        self,
        model: PackedModel,
        prompts: Rows,
        completions: Rows,
        kept: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        uses, shared = Counter(map(tuple, prompts)), {}
        tokens: list[int] = []
        spans, table, sources = [], [], []

        def read(row: int, start: int, ids: Sequence[int]) -> list[int]:
            if ids:
                spans.append(Span(row, start, start + len(ids)))
                tokens.extend(ids)
            return list(range(len(tokens) - len(ids), len(tokens)))

        for row, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
            key = tuple(prompt)
            if key not in shared:  # sharing a lone BOS token would save less than its mask costs
                shared[key] = read(row, 0, prompt) if uses[key] > 1 and len(key) > 1 else []
            done = len(shared[key])
            slots = shared[key] + read(row, done, [*prompt, *completion[:-1]][done:])
            table.append(torch.tensor(slots, device="cpu"))
            sources += slots[len(prompt) - 1 :][: len(completion)]

        self._packed, self.model, device = model, model.model, model.device
        self._layout = Extend(pad_sequence(table, batch_first=True).to(device), spans)
        self._tokens = torch.tensor(tokens, device=device)
        self._sources = self._tokens.new_tensor(sources)
        self.targets = self._tokens.new_tensor([x for ids in completions for x in ids])
        self._hidden = None
        if kept is not None:
            states, stored = kept
            slots_read = torch.cat([stored[row, start:end] for row, start, end in spans])
            self._hidden = states[slots_read][None]

    def run(self, head: nn.Module | None) -> Tensor:
        model, hidden = self._packed, self._hidden
        lower_blocks = () if hidden is None else find_blocks(model.model)[: model.kept_blocks]
        with replaced(dict.fromkeys(lower_blocks, lambda *_, **__: hidden)):
            found = _up_to(head, lambda: model(self._tokens, self._layout, self._sources))
        return found.flatten(0, -2)

    def bind(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return in_layout(self._layout, forward, *args, **kwargs)


class PaddedReplay:
    """Pads rows of similar length on the right, where a causal model cannot see the padding."""

    def __init__(self, decoder: Decoder, prompts: Rows, completions: Rows) -> None:
        self.model, self._device = decoder.model, decoder.device
        self._starts, self._counts = list(map(len, prompts)), list(map(len, completions))
        self._rotation_limit = fixed_rotation_length(decoder.model)
        # The last token is read only if it counts toward a length that changes the rotation.
        self._rows = [
            [*prompt, *completion]
            if len(prompt) + len(completion) > self._rotation_limit
            else [*prompt, *completion[:-1]]
            for prompt, completion in zip(prompts, completions, strict=True)
        ]
        every_row = [list(range(len(prompts)))]
        self._groups = every_row if decoder.sharded else list(self._group_by_length())
        targets = [token for ids in completions for token in ids]
        self.targets = torch.tensor(targets, dtype=torch.int64, device=decoder.device)

    def _group_by_length(self) -> Iterator[list[int]]:
        lengths = list(map(len, self._rows))
        group: list[int] = []
        for row in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
            if group:
                width = lengths[group[0]]
                slack = 0 if width > self._rotation_limit else _MOST_PADDING * width
                if lengths[row] < width - slack:
                    yield group
                    group = []
            group.append(row)
        yield group

    def _forward(self, head: nn.Module | None, **inputs: Any) -> Tensor:
        return _up_to(head, lambda: self.model(**inputs, use_cache=False, return_dict=True).logits)

    def run(self, head: nn.Module | None) -> Tensor:
        keeps_logits = "logits_to_keep" in inspect.signature(self.model.forward).parameters
        by_row = {}
        for group in self._groups:
            rows = [torch.tensor(self._rows[row], device="cpu") for row in group]
            ids = pad_sequence(rows, batch_first=True).to(self._device)
            mask = pad_sequence(list(map(torch.ones_like, rows)), batch_first=True)
            width = ids.shape[1]
            kept = {"logits_to_keep": width + 1 - min(self._starts[row] for row in group)}
            outputs = self._forward(
                head,
                input_ids=ids,
                attention_mask=mask.to(self._device),
                **kept if keeps_logits else {},
            )
            skipped = width - outputs.shape[1]
            for row, own in zip(group, outputs.unbind(), strict=True):
                by_row[row] = own.narrow(0, self._starts[row] - 1 - skipped, self._counts[row])
        return torch.cat([by_row[row] for row in sorted(by_row)]).to(self._device)

    def bind(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)
