"""Which of a model's weights learn."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from normfast.models import adapters
from normfast.models import structure as anatomy
from normfast.models.one_head import head_masks
from normfast.settings import Settings, top_blocks


@dataclass(frozen=True)
class Trainable:
    names: list[str]
    shared_blocks: int = 0  # the lowest ones, whose output no trained weight affects
    masks: dict[str, Tensor] = field(default_factory=dict)  # for parameters that learn in part
    adapter: Any = None  # peft's wrapper, if the adapter was made for this run


def _top(model: Any, trainable: str) -> Trainable:
    blocks, count = anatomy.find_blocks(model), top_blocks(trainable)
    if count > len(blocks):
        raise ValueError(f"trainable={trainable!r}, but the model has only {len(blocks)} blocks")
    masks = head_masks(blocks[-1], model.config) if trainable == "one-head" else {}
    chosen = set(masks or blocks[-count:].parameters())
    named = {name: p for name, p in model.named_parameters() if p in chosen}
    by_name = {name: masks[p].expand_as(p) for name, p in named.items() if p in masks}
    return Trainable(list(named), len(blocks) - count, by_name)


def _new_adapter(model: Any, settings: Settings) -> Any:
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_rank,
        lora_alpha=2 * settings.lora_rank,
        target_modules="all-linear",
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    with torch.random.fork_rng(devices=[]):  # the same start in every process, and on resuming
        torch.default_generator.manual_seed(settings.seed % 2**63)
        return get_peft_model(model, config).eval()


@contextmanager
def choose(model: Any, settings: Settings) -> Iterator[Trainable]:
    """An adapter that this adds is merged in afterwards, or taken off if the block fails."""
    anatomy.find_blocks(model)
    if settings.trainable == "all":
        yield Trainable([name for name, _ in model.named_parameters()])
    elif settings.trainable != "lora":
        yield _top(model, settings.trainable)
    elif names := adapters.trained_names(model):
        yield Trainable(names)
    else:
        adapter = _new_adapter(model, settings)
        try:
            yield Trainable(adapters.trained_names(model), adapter=adapter)
        except BaseException:
            adapter.unload()
            raise
        adapter.merge_and_unload()
