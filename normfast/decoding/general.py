"""The general way: a model's own forward pass and cache, called as transformers calls them."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin
from transformers.generation.utils import ALL_CACHE_NAMES

from normfast.decoding.batch import Batch
from normfast.models import internals
from normfast.models.families import family_of
from normfast.models.structure import position_table_size
from normfast.ops.linear import NativeProducts


@dataclass
class PaddedRows:
    """Rows that share a forward pass, with the inputs that transformers' `generate` prepared."""

    rows: Tensor  # their places in the batch
    ids: Tensor  # [rows, T], padded
    config: Any
    inputs: dict[str, Any]
    # A few models, such as RecurrentGemma, keep part of their cache as attributes of their modules.
    module_states: Sequence[tuple[Any, str, Tensor]] = ()

    @property
    def cache_name(self) -> str | None:
        return next((name for name in ALL_CACHE_NAMES if name in self.inputs), None)

    def longest(self, mask_name: str) -> int:
        mask = self.inputs.get(mask_name)
        return self.ids.shape[1] if mask is None else int(mask.sum(-1).max())


def _prepare(model: Any, rows: list[int], prompts: list[Sequence[int]], new: int) -> PaddedRows:
    """Have transformers prepare the cache and other inputs, whatever the generation config says."""

    def capture(_: Any, ids: Tensor, generation_config: Any, **inputs: Any) -> PaddedRows:
        del inputs["logits_processor"], inputs["stopping_criteria"]
        return PaddedRows(ids.new_tensor(rows), ids, generation_config, inputs)

    plain = copy.copy(model)
    plain.generation_config = GenerationConfig(use_cache=family_of(model).cache)
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(x)) + list(x) for x in prompts], device=model.device)
    mask = ids.new_tensor([[0] * (width - len(x)) + [1] * len(x) for x in prompts])
    prepared: PaddedRows = GenerationMixin.generate(
        plain, ids, attention_mask=mask, max_new_tokens=new, custom_generate=capture
    )
    return prepared


class GeneralBatch(Batch):
    """It is static, since only the model knows how to drop a row from its cache."""

    def __init__(self, model: Any, groups: list[PaddedRows]) -> None:
        rows = torch.cat([group.rows for group in groups])
        super().__init__(len(rows), rows.device, True, position_table_size(model))
        self._model, self._groups, self._order = model, groups, rows.argsort()
        self._is_half_on_cpu = rows.is_cpu and model.dtype.itemsize == 2
        seq2seq = model.config.is_encoder_decoder
        self._mask_name = "decoder_attention_mask" if seq2seq else "attention_mask"

    @classmethod
    def from_prompts(
        cls, model: Any, prompts: Sequence[Sequence[int]], samples: int, new_tokens: int, pad: bool
    ) -> Self:
        """Start a batch. Unless it may `pad` them, only prompts of equal length share a pass."""
        groups = defaultdict(list)
        for row in range(len(prompts) * samples):
            groups[pad or len(prompts[row // samples])].append(row)
        return cls(
            model,
            [
                _prepare(model, rows, [prompts[row // samples] for row in rows], new_tokens)
                for rows in groups.values()
            ],
        )

    def _forward(self, group: PaddedRows, is_prefill: bool) -> Tensor:
        model, ids, inputs = self._model, group.ids, group.inputs
        self._require_positions(ids.shape[1], lambda: group.longest(self._mask_name))
        for attributes, name, state in group.module_states:
            attributes[name] = state
        # For several rows in half precision. It reaches layers that a shallow copy cannot replace.
        rows = ids.numel() if is_prefill else len(ids)
        with NativeProducts() if self._is_half_on_cpu and rows > 2 else nullcontext():
            if is_prefill:
                outputs = internals.prefill(model, ids, group.config, inputs)
            else:
                unread = 1 if inputs["use_cache"] else None
                step = model.prepare_inputs_for_generation(
                    ids, next_sequence_length=unread, **inputs
                )
                outputs = model(**step, return_dict=True)
        group.inputs = internals.next_inputs(model, outputs, inputs)
        if len(self._groups) > 1:
            group.module_states = [
                (attributes, name, value)
                for attributes in map(vars, model.modules())
                for name, value in attributes.items()
                if isinstance(value, Tensor)
            ]
        logits: Tensor = outputs.logits[:, -1]
        return logits.to(ids.device, torch.float32, copy=True)

    def _run(self, is_prefill: bool) -> Tensor:
        logits = [self._forward(group, is_prefill) for group in self._groups]
        return logits[0] if len(logits) == 1 else torch.cat(logits)[self._order]

    def prefill(self) -> Tensor:
        return self._run(is_prefill=True)

    def reorder(self, parents: Tensor) -> None:
        for group in self._groups:
            own = torch.searchsorted(group.rows, parents[group.rows])
            group.ids = group.ids[own]
            if name := group.cache_name:
                group.inputs[name] = internals.reorder_cache(self._model, group.inputs[name], own)

    def _extend(self, tokens: Tensor) -> Tensor:
        for group in self._groups:
            group.ids = torch.cat([group.ids, tokens[group.rows, None]], 1)
        return self._run(is_prefill=False)

    def export_cache(self) -> Any:
        """Return the model's own cache."""
        (group,) = self._groups
        return group.inputs[name] if (name := group.cache_name) else None
