"""Running a sequence classifier on batches, so that each text gets the logits it gets alone."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from normfast.models.adapters import unwrapped
from normfast.models.shallow_copy import shallow_copy

_CPU_BATCH, _BATCH = 16, 128  # a CPU pays for padding, and a GPU for launches


class BatchedClassifier:
    """Pads by what the model expects, whatever pad token and side its tokenizer has, if any."""

    def __init__(self, model: Any) -> None:
        self.model = shallow_copy(model)
        inner = unwrapped(self.model)
        self._pad = getattr(inner.config.get_text_config(), "pad_token_id", None)
        if self._pad is None:
            inner.config = copy.deepcopy(inner.config)
        self._config = inner.config.get_text_config()
        # Padding on the left would move a text's positions. Only XLNet reads the last column.
        self._side = "left" if self._config.model_type == "xlnet" else "right"

    def __call__(self, inputs: Sequence[Any]) -> Tensor:
        """Return the fp32 [N, labels] logits of N tokenized texts, in one forward pass."""
        if (pad := self._pad) is None:
            # A decoder reads the last token that is not padding, so no text may end in the pad id.
            pad = min(set(range(len(inputs) + 1)) - {x["input_ids"][-1] for x in inputs})
            self._config.pad_token_id = pad
        batch = {
            name: pad_sequence(
                [torch.tensor(x[name]) for x in inputs],
                batch_first=True,
                padding_value=pad if name == "input_ids" else 0,
                padding_side=self._side,
            ).to(self.model.device)
            for name in inputs[0]
        }
        logits: Tensor = self.model(**batch).logits
        return logits.float()


@torch.no_grad()
def class_logits(model: Any, inputs: Sequence[Any]) -> Tensor:
    """Return fp64 [N, labels] logits on the CPU, from batches of like lengths."""
    order = sorted(range(len(inputs)), key=lambda i: len(inputs[i]["input_ids"]))
    classifier, logits = BatchedClassifier(model), torch.empty(len(inputs), model.config.num_labels)
    classifier.model.eval()
    size = _CPU_BATCH if model.device.type == "cpu" else _BATCH
    for start in range(0, len(inputs), size):
        batch = order[start : start + size]
        logits[batch] = classifier([inputs[i] for i in batch]).cpu()
    return logits.double()
