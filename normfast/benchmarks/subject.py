"""The model that is measured, and real inputs for it."""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfast.data.prompts import starter_prompts
from normfast.models.load import load_generator, load_tokenizer
from normfast.models.quantization import quantize
from normfast.models.quantized_layers import quantized_bits
from normfast.models.tokens import encode, eos_ids


class Head(NamedTuple):
    """The output layer at work, at 1,024 places in running text."""

    hidden: Tensor
    weight: Tensor
    logits: Tensor
    targets: Tensor


class Subject:
    """Holds a model as `from_pretrained` gives it, which is `own`, and in other precisions."""

    def __init__(self, name: str) -> None:
        self.name, self.own = name, load_generator(name, "auto").requires_grad_(False)
        if quantized_bits(self.own):
            raise ValueError(f"{name} is quantised: give the model that it was made from")
        self.dtype, self.tokenizer = (
            str(self.own.dtype).removeprefix("torch."),
            load_tokenizer(name),
        )
        self.vocab: int = self.own.get_output_embeddings().out_features
        self.eos_ids = sorted(eos_ids(self.own, self.tokenizer))
        self._models = {self.dtype: self.own}
        text = " ".join(starter_prompts())
        (ids,) = encode(self.own, self.tokenizer, [text], special=False)
        self._ids = torch.tensor(ids)

    def prompts(self, count: int, length: int) -> Tensor:
        return self._ids[: count * length].view(count, length)

    def in_dtype(self, dtype: str) -> Any:
        """Return the model in one of `DTYPES`."""
        if dtype not in self._models:
            self._models[dtype] = (
                quantize(self.own, int(dtype.removeprefix("int")))
                if dtype.startswith("int")
                else load_generator(self.name, dtype).requires_grad_(False)
            )
        return self._models[dtype]

    @property
    def model(self) -> Any:
        """The model in fp32, by which results are checked."""
        return self.in_dtype("float32")

    @cached_property
    def head(self) -> Head:
        layer, ids, seen = self.model.get_output_embeddings(), self.prompts(16, 64), []
        decoder = {"decoder_input_ids": ids} if self.model.config.is_encoder_decoder else {}
        with layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            self.model(ids, attention_mask=torch.ones_like(ids), **decoder)
        hidden, weight = seen[0].flatten(0, 1), layer.weight.detach()
        return Head(hidden, weight, hidden @ weight.T, self._ids[1 : ids.numel() + 1])
