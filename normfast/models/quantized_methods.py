"""The methods of `PreTrainedModel` that take every weight for a parameter, for a quantised model.

They are attributes of the model, which keeps its class, and are copied and pickled with it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from torch import nn
from transformers import PreTrainedModel

from normfast.models.quantized_layers import QuantizedEmbedding, QuantizedLinear

_REFUSED = (
    "add_adapter",
    "dequantize",
    "init_weights",
    "initialize_weights",
    "load_adapter",
    "load_state_dict",
    "post_init",
    "resize_position_embeddings",
    "resize_token_embeddings",
)


def _refuse(method: str, *_: Any, **__: Any) -> NoReturn:
    raise ValueError(
        f"a quantised model does not support {method}: call it on the model that this one was "
        "made from, and quantise that again"
    )


def _tie_weights(*_: Any, **__: Any) -> None:
    """Do nothing, since all that was tied when the model was quantised still is."""


def _num_parameters(
    model: Any, only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    """Count the weights as in the model that this one was made from."""
    count: int = type(model).num_parameters(model, only_trainable, exclude_embeddings)
    if only_trainable:
        return count
    layers = [x for x in model.modules() if isinstance(x, QuantizedLinear)]
    embeddings = [x for x in model.modules() if isinstance(x, QuantizedEmbedding)]
    tied = {id(x.table): x.num_embeddings * x.embedding_dim for x in embeddings}
    count += sum(x.out_features for x in layers if x.bias is not None)
    count += sum(x.out_features * x.in_features for x in layers if id(x.weight) not in tied)
    return count - len(embeddings) + (0 if exclude_embeddings else sum(tied.values()))


def _get_memory_footprint(model: Any, return_buffers: bool = True) -> int:
    floats: int = type(model).get_memory_footprint(model, return_buffers)
    layers = (x for x in model.modules() if isinstance(x, QuantizedLinear))
    return floats + sum(x.nbytes for layer in layers for x in layer.tensors().values())


def override_methods(model: nn.Module, save: Callable[..., None]) -> None:
    """Give the methods to each transformers model in `model`, with `save` as `save_pretrained`."""
    for part in (x for x in model.modules() if isinstance(x, PreTrainedModel)):
        vars(part).update(
            {method: partial(_refuse, method) for method in _REFUSED},
            tie_weights=_tie_weights,
            num_parameters=partial(_num_parameters, part),
            get_memory_footprint=partial(_get_memory_footprint, part),
            save_pretrained=partial(save, part),
        )
