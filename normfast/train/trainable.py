"""Choosing a model's trainable parameters."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from normfast.models import adapters, structure
from normfast.models.one_head import head_masks
from normfast.train.config import Settings, top_blocks


@dataclass(frozen=True)
class Trainable:
    names: list[str]
    shared_blocks: int = 0  # the lowest ones, whose output no trained weight affects
    masks: dict[str, Tensor] = field(
        default_factory=dict
    )  # for parameters that are trained in part
    adapter: Any = None  # peft's wrapper, if the adapter was made for this run


def _top(model: Any, trainable: str) -> Trainable:
    blocks, count = structure.find_blocks(model), top_blocks(trainable)
    if count > len(blocks):
        raise ValueError(f"trainable={trainable!r}, but the model has only {len(blocks)} blocks")
    masks = head_masks(blocks[-1], structure.text_config(model)) if trainable == "one-head" else {}
    chosen = set(masks or blocks[-count:].parameters())
    named = {name: p for name, p in model.named_parameters() if p in chosen}
    by_name = {name: masks[p].expand_as(p) for name, p in named.items() if p in masks}
    # Under LoRA's `layer_replication`, a lower block may have the same weights.
    shared = next(i for i, block in enumerate(blocks) if not chosen.isdisjoint(block.parameters()))
    return Trainable(list(named), shared, by_name)


@contextmanager
def choose(model: Any, settings: Settings) -> Iterator[Trainable]:
    """Yield the trainable parameters. A new adapter is merged afterwards, or removed on failure."""
    if settings.trainable == "all":
        yield Trainable([name for name, _ in model.named_parameters()])
    elif settings.trainable != "lora":
        yield _top(model, settings.trainable)
    elif names := adapters.trained_names(model):
        yield Trainable(names)
    else:
        adapter = adapters.add_lora(model, settings.lora_rank, settings.seed)
        try:
            yield Trainable(adapters.trained_names(model), adapter=adapter)
        except BaseException:
            adapter.unload()
            raise
        adapter.merge_and_unload()
