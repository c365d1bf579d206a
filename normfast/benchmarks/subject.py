"""The model that is measured, and real inputs for it."""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfast.data.prompts import starter_prompts
from normfast.models.load import load_generator, load_tokenizer
from normfast.models.quantization import quantize
from normfast.models.tokens import encode


class Head(NamedTuple):
    """The output layer at work, at 1,024 places in running text."""

    hidden: Tensor
    weight: Tensor
    logits: Tensor
    targets: Tensor


class Subject:
    def __init__(self, name: str) -> None:
        self.name, self.model = name, load_generator(name).requires_grad_(False)
        self.tokenizer = load_tokenizer(name)
        text = " ".join(starter_prompts())
        (ids,) = encode(self.model, self.tokenizer, [text], special=False)
        self._ids = torch.tensor(ids)

    def prompts(self, count: int, length: int) -> Tensor:
        return self._ids[: count * length].view(count, length)

    @cached_property
    def int8(self) -> Any:
        return quantize(self.model)

    @cached_property
    def head(self) -> Head:
        layer, ids, seen = self.model.get_output_embeddings(), self.prompts(16, 64), []
        decoder = {"decoder_input_ids": ids} if self.model.config.is_encoder_decoder else {}
        with layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            self.model(ids, attention_mask=torch.ones_like(ids), **decoder)
        hidden, weight = seen[0].flatten(0, 1), layer.weight.detach()
        return Head(hidden, weight, hidden @ weight.T, self._ids[1 : ids.numel() + 1])
