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
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from normfast import storage, tensor_file
from normfast.models.quantized_layers import QuantizedEmbedding, QuantizedHead, QuantizedLinear
from normfast.models.quantized_methods import override_methods
from normfast.ops.quantized import QuantizedWeight

FILE, FORMAT_VERSION = "quantized.safetensors", 2


def _paths(named: Iterable[tuple[str, Any]]) -> dict[Any, list[str]]:
    """Return each tensor's or module's paths, of which a tied one has several."""
    paths = defaultdict(list)
    for path, value in named:
        paths[value].append(path)
    return paths


def _contents(model: Any) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the record of where each tensor belongs, and the tensors."""
    shared = {"remove_duplicate": False}
    floats = _paths([*model.named_parameters(**shared), *model.named_buffers(**shared)])
    tensors = {paths[0]: x.detach() for x, paths in floats.items()}
    modules = _paths(model.named_modules(**shared))
    layers, embeddings, owners = [], [], {}
    for layer, paths in modules.items():
        if isinstance(layer, QuantizedLinear):
            tensors |= {f"{paths[0]}.{name}": x for name, x in layer.tensors().items()}
            layers.append({"paths": paths, "shape": layer.weight.shape, "bits": layer.weight.bits})
            owners[id(layer.weight)] = paths[0]
    for layer, paths in modules.items():
        if isinstance(layer, QuantizedEmbedding):
            if id(layer.table) not in owners:
                raise ValueError(f"{paths[0]} reads an output layer that this model does not have")
            embeddings.append({"paths": paths, "layer": owners[id(layer.table)]})
    record = {"layers": layers, "embeddings": embeddings, "floats": [*floats.values()]}
    return record, {name: x.contiguous() for name, x in tensors.items()}


def save_quantized(
    model: Any, save_directory: str | os.PathLike[str], *, max_shard_size: object = None
) -> None:
    """Write a quantised model. It is one file, whatever `max_shard_size` `push_to_hub` passes."""
    folder = Path(save_directory)
    if taken := [*folder.glob("*.safetensors"), *folder.glob("*.bin")]:
        raise FileExistsError(f"{taken[0]} is another model's weights: choose another folder")
    record, tensors = _contents(model)
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    text = config.to_json_string()
    record |= {"format_version": FORMAT_VERSION, "config": json.loads(text)}
    storage.write_text(folder / "config.json", text)
    if model.can_generate():
        text = model.generation_config.to_json_string(keys_to_pop=["compile_config"])
        storage.write_text(folder / "generation_config.json", text)
    tensor_file.write(folder / FILE, tensors, record)


def _put(model: nn.Module, paths: list[str], value: Tensor | nn.Module) -> None:
    for path in paths:
        owner, _, name = path.rpartition(".")
        setattr(model.get_submodule(owner), name, value)


def _require_shape(path: str, empty: Tensor, shape: Iterable[int]) -> None:
    if empty.shape != tuple(shape):
        raise ValueError(f"config.json gives {path} the shape {list(empty.shape)}")


def _fill(model: Any, record: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    for layer in record["layers"]:
        path, (rows, cols) = layer["paths"][0], layer["shape"]
        own = {
            k.removeprefix(f"{path}."): x for k, x in tensors.items() if k.startswith(f"{path}.")
        }
        weight = QuantizedWeight(own.pop("packed"), own.pop("scales"), (rows, cols), layer["bits"])
        empty = model.get_submodule(path)
        _require_shape(
            path, empty.weight.T if type(empty) is Conv1D else empty.weight, weight.shape
        )
        kind: Any = QuantizedHead if "mean" in own else QuantizedLinear
        _put(model, layer["paths"], kind(weight, **own))
    for tied in record.get("embeddings", ()):
        path, head = tied["paths"][0], model.get_submodule(tied["layer"])
        padding = model.get_submodule(path).padding_idx
        _put(model, tied["paths"], QuantizedEmbedding(head, tensors[f"{path}.scale"], padding))
    shared = {"remove_duplicate": False}
    expected = dict([*model.named_parameters(**shared), *model.named_buffers(**shared)])
    for paths in record["floats"]:
        value = tensors[paths[0]]
        if (empty := expected.get(paths[0])) is not None:
            _require_shape(paths[0], empty, value.shape)
        is_parameter = isinstance(empty, nn.Parameter)
        _put(model, paths, nn.Parameter(value, requires_grad=False) if is_parameter else value)
    if lacking := [name for name, p in model.named_parameters() if p.is_meta]:
        raise ValueError(f"it lacks {lacking[0]}")


def _require_no_hole(path: Path, tensors: dict[str, Tensor]) -> None:
    """Check a file that has no checksum for the zeros that an unfinished copy leaves.

    A zero byte is the lowest level, or below it. No trained layer has that for 256 bytes on end.
    """
    for name, packed in tensors.items():
        if name.endswith(".packed") and not packed.flatten(-2).amax(-1).all():
            raise ValueError(f"{path} is damaged: part of {name} is all zeros")


def _require_same_config(path: Path, saved: dict[str, Any]) -> None:
    """Many a change to a config leaves each shape as it was, and yet makes another model."""
    found = json.loads(path.read_text(encoding="utf-8"))
    for key in sorted(saved.keys() | found.keys()):
        if json.dumps(now := found.get(key)) != json.dumps(before := saved.get(key)):
            raise ValueError(
                f"{path} has {key}={now!r}, and the model was saved with {before!r}: put that "
                "back, or change the model that it was made from and quantise it again"
            )


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    file = tensor_file.TensorFile(path, FORMAT_VERSION)
    record, tensors = file.record, {name: file.read(name) for name in file.names}
    if record["format_version"] == 1:
        _require_no_hole(path, tensors)
    else:
        file.verify()
        _require_same_config(path.with_name("config.json"), record["config"])
    return record, tensors


def read_quantized(path: Path, config: Any) -> Any:
    """Build the model that `config` describes around the tensors of the file at `path`."""
    record, tensors = _read(path)
    kind = getattr(transformers, (config.architectures or ["none"])[0], None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise ValueError(f"{path} is for {config.architectures}, which transformers does not have")
    with torch.random.fork_rng(devices=[]), init_empty_weights():
        model = kind(config)
    try:
        _fill(model, record, tensors)
    except (KeyError, AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or does not fit its config.json: {error}") from error
    override_methods(model, save_quantized)
    return model.eval()
