"""What the machine can do at best, and so the least time that a piece of work can take."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from normfast.benchmarks.timing import Cost, Entry, take_turns
from normfast.models.families import family_of
from normfast.models.quantized_layers import QuantizedLinear
from normfast.ops import backend
from normfast.ops.quantized import QuantizedWeight

_FLOATS, _SIDE = 1 << 27, 1536  # 512 MB, which no cache holds; and a square matrix
_PRODUCTS = {  # the limits that bound arithmetic in each kind of weight
    "fp32": ("torch's product, GFLOP/s", "normfast's product, GFLOP/s"),
    "half": ("torch's product, GFLOP/s", "normfast's product, GFLOP/s", "bf16 product, GFLOP/s"),
    "integer": ("int8 product, GOP/s",),
}


def limits(rounds: int) -> dict[str, float]:
    """Return the machine's best rates. A copy counts the bytes read and those written."""
    source, target, square = torch.ones(_FLOATS), torch.ones(_FLOATS), torch.ones(_SIDE, _SIDE)
    product, half = partial(backend.select(square.device).linear, bias=None), square.bfloat16()
    tall, size = source.view(-1, min(_FLOATS, 1024)), 2 * _SIDE**3
    work: dict[str, tuple[int, Callable[[], object]]] = {
        "read, GB/s": (source.nbytes, source.sum),
        "read by a product": (source.nbytes, partial(product, tall[:1], tall)),
        "copy, GB/s": (2 * source.nbytes, lambda: target.copy_(source)),
        "torch's product, GFLOP/s": (size, lambda: square @ square),
        "normfast's product, GFLOP/s": (size, partial(product, square, square)),
        "bf16 product, GFLOP/s": (size, partial(product, half, half)),
        "int8 product, GOP/s": (size, partial(product, square, QuantizedWeight.of(square))),
    }
    seconds = take_turns({name: Entry(run) for name, (_, run) in work.items()}, rounds)
    rates = {name: amount / min(seconds[name]) / 1e9 for name, (amount, _) in work.items()}
    rates["read, GB/s"] = max(rates["read, GB/s"], rates.pop("read by a product"))
    return rates


def least_seconds(costs: Sequence[Cost], rates: Mapping[str, float]) -> float:
    """Return the time if each pass were bound by memory or by arithmetic, and by nothing else."""
    best = {kind: max(rates[name] for name in names) for kind, names in _PRODUCTS.items()}
    return 1e-9 * sum(
        max(cost.size / rates["read, GB/s"], sum(n / best[x] for x, n in cost.operations.items()))
        for cost in costs
    )


def _layer_cost(layer: Any) -> Cost:
    """Return the cost of one row."""
    weight, operations = layer.weight, 2 * layer.weight.shape[0] * layer.weight.shape[1]
    if isinstance(weight, QuantizedWeight):
        return Cost(weight.packed.nbytes + weight.scales.nbytes, {"integer": operations})
    return Cost(weight.nbytes, {"fp32" if weight.itemsize == 4 else "half": operations})


def generation_costs(model: Any, prompts: int, length: int, new: int, rows: int = 0) -> list[Cost]:
    """Return the cost of each forward pass, or nothing if the model is not a plain dense one.

    `rows` is the number of rows that are decoded, if that is more than one for each prompt.
    """
    config, head = model.config, model.get_output_embeddings()
    if family_of(model).description is None or getattr(config, "sliding_window", None):
        return []
    kinds = nn.Linear | Conv1D | QuantizedLinear
    layers = {x: _layer_cost(x) for x in model.modules() if isinstance(x, kinds)}
    heads, blocks = config.num_attention_heads, config.num_hidden_layers
    dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    cached = 2 * blocks * getattr(config, "num_key_value_heads", heads) * dim * model.dtype.itemsize

    def one_pass(tokens: int, outputs: int, keys: float, stored: int) -> Cost:
        operations = dict.fromkeys(_PRODUCTS, 0.0) | {
            "fp32": 4 * blocks * heads * dim * tokens * keys
        }
        for layer, cost in layers.items():
            for kind, count in cost.operations.items():
                operations[kind] += count * (outputs if layer is head else tokens)
        return Cost(sum(cost.size for cost in layers.values()) + stored * cached, operations)

    rows = rows or prompts
    steps = (one_pass(rows, rows, length + i, prompts * length + rows * i) for i in range(1, new))
    return [one_pass(prompts * length, prompts, length / 2, 0), *steps]
