"""A quantised model's folder: transformers' configs, and one file of all its tensors.

The file's name is not transformers' own, so `from_pretrained` refuses the folder. It would
otherwise draw the quantised layers at random.
"""

import copy
import json
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from normfast import storage
from normfast.models.quantized_layers import QuantizedHead, QuantizedLinear
from normfast.ops.quantized import QuantizedWeight

FILE, FORMAT_VERSION = "quantized.safetensors", 1


def _paths(named: Iterable[tuple[str, Any]]) -> dict[Any, list[str]]:
    """Return each tensor's or module's paths, of which a tied one has several."""
    paths = defaultdict(list)
    for path, value in named:
        paths[value].append(path)
    return paths


class SaveQuantized:
    """A quantised model's `save_pretrained`. As an attribute, it is copied with its model."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def __call__(self, save_directory: str | os.PathLike[str]) -> None:
        model, folder = self.model, Path(save_directory)
        if taken := [*folder.glob("*.safetensors"), *folder.glob("*.bin")]:
            raise FileExistsError(f"{taken[0]} is another model's weights: choose another folder")
        shared = {"remove_duplicate": False}
        floats = _paths([*model.named_parameters(**shared), *model.named_buffers(**shared)])
        tensors = {paths[0]: x.detach() for x, paths in floats.items()}
        layers = []
        for layer, paths in _paths(model.named_modules(**shared)).items():
            if isinstance(layer, QuantizedLinear):
                tensors |= {f"{paths[0]}.{name}": x for name, x in layer.tensors().items()}
                layers.append(
                    {"paths": paths, "shape": layer.weight.shape, "bits": layer.weight.bits}
                )
        record = {"format_version": FORMAT_VERSION, "layers": layers, "floats": [*floats.values()]}

        config = copy.deepcopy(model.config)
        config.architectures, config.dtype = [type(model).__name__], model.dtype
        storage.write_text(folder / "config.json", config.to_json_string())
        if model.can_generate():
            text = model.generation_config.to_json_string(keys_to_pop=["compile_config"])
            storage.write_text(folder / "generation_config.json", text)
        with storage.atomic(folder / FILE) as draft:
            dense = {name: x.contiguous() for name, x in tensors.items()}
            save_file(dense, draft, {"normfast": json.dumps(record)})


def _put(model: nn.Module, paths: list[str], value: Tensor | nn.Module) -> None:
    for path in paths:
        owner, _, name = path.rpartition(".")
        setattr(model.get_submodule(owner), name, value)


def _fill(model: Any, record: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    for layer in record["layers"]:
        prefix = f"{layer['paths'][0]}."
        own = {key.removeprefix(prefix): x for key, x in tensors.items() if key.startswith(prefix)}
        rows, cols = layer["shape"]
        weight = QuantizedWeight(own.pop("packed"), own.pop("scales"), (rows, cols), layer["bits"])
        kind: Any = QuantizedHead if "mean" in own else QuantizedLinear
        _put(model, layer["paths"], kind(weight, **own))
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for paths in record["floats"]:
        value = tensors[paths[0]]
        if (empty := parameters.get(paths[0])) is not None:
            if empty.shape != value.shape:
                raise ValueError(f"config.json gives {paths[0]} the shape {list(empty.shape)}")
            value = nn.Parameter(value, requires_grad=False)
        _put(model, paths, value)
    if lacking := [name for name, p in model.named_parameters() if p.is_meta]:
        raise ValueError(f"it lacks {lacking[0]}")


def read_quantized(path: Path, config: Any) -> Any:
    """Build the model that `config` describes around the tensors of the file at `path`."""
    try:
        with safe_open(path, "pt") as file:
            header = (file.metadata() or {}).get("normfast", "")
            record = storage.parse_versioned(header, FORMAT_VERSION, path)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    kind = getattr(transformers, (config.architectures or ["none"])[0], None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise ValueError(f"{path} is for {config.architectures}, which transformers does not have")
    with torch.random.fork_rng(devices=[]), init_empty_weights():
        model = kind(config)
    try:
        _fill(model, record, tensors)
    except (KeyError, AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or does not fit its config.json: {error}") from error
    vars(model)["save_pretrained"] = SaveQuantized(model)
    return model.eval()
