"""What each low precision costs GPT-2 in perplexity, and normfast's int8 product beside torch's.

python bench/precision.py DATA_FOLDER
"""

import sys
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.ao import quantization
from torch.ao.nn.quantized import dynamic
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from normfast.benchmarks.config import BENCH_MODEL, BENCH_ROUNDS
from normfast.benchmarks.subject import Subject
from normfast.benchmarks.timing import Entry, take_turns
from normfast.models.quantization import Int8Linear
from normfast.studies.corpus import cut_windows

WINDOWS, TOKENS = 32, 256


def torch_int8(model: Any) -> Any:
    """torch's dynamic quantisation, with a scale for each output. It knows only nn.Linear."""
    model = deepcopy(model)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Conv1D):
            linear = nn.Linear(*layer.weight.shape)
            linear.load_state_dict({"weight": layer.weight.T, "bias": layer.bias})
            model.set_submodule(name, linear)
    config = {nn.Linear: quantization.per_channel_dynamic_qconfig}
    return quantization.quantize_dynamic(model, config, inplace=True)


def in_bf16(model: Any) -> Any:
    """Its products are summed in fp32 and rounded, as bf16 hardware does, so any CPU will do."""

    def product(layer: Any, x: Tensor) -> Tensor:
        weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
        bias = None if layer.bias is None else layer.bias.float()
        return functional.linear(x.float(), weight.float(), bias).bfloat16()

    model = deepcopy(model).bfloat16()
    for layer in model.modules():
        if isinstance(layer, Conv1D | nn.Linear):
            layer.forward = partial(product, layer)
    return model


def perplexity(model: Any, windows: Tensor) -> float:
    return float(
        torch.stack([model(ids, labels=ids).loss for ids in windows[:, None]]).mean().exp()
    )


def products(model: Any, rows: int) -> Entry:
    """Every int8 layer once, as in a step of decoding."""
    layers = [x for x in model.modules() if isinstance(x, Int8Linear | dynamic.Linear)]
    inputs = [torch.randn(rows, layer.in_features) for layer in layers]
    return Entry(lambda: [layer(x) for layer, x in zip(layers, inputs, strict=True)])


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    subject = Subject(BENCH_MODEL)
    texts = pd.read_json(Path(sys.argv[1]) / "webtext/documents.jsonl", lines=True).text
    documents = subject.tokenizer(list(texts), verbose=False).input_ids
    windows = torch.tensor(cut_windows(documents, TOKENS, 0)[:WINDOWS])
    int8 = {"int8": subject.int8, "torch's int8": torch_int8(subject.model)}
    floats = {"float32": subject.model, "bfloat16": in_bf16(subject.model)}
    for name, model in (floats | int8).items():
        print(f"{name}: perplexity {perplexity(model, windows):.2f}", flush=True)
    for rows in (1, 32):
        entries = {name: products(model, rows) for name, model in int8.items()}
        ours, theirs = take_turns(entries, BENCH_ROUNDS).values()
        print(
            f"rows: {rows}, torch's time over normfast's: {np.median(np.divide(theirs, ours)):.2f}"
        )
