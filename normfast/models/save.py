"""The one writer of language models. Plain transformers opens its result, with the same logits."""

import copy
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from normfast.models import adapters
from normfast.models.load import quietly
from normfast.models.tokens import eos_ids
from normfast.notices import warn


def _save_for_generation(folder: Path, model: Any, tokenizer: Any) -> None:
    """Save the tokenizer, and a generation config that ends a text where training did."""
    config = copy.deepcopy(model.generation_config)
    listed = config.eos_token_id
    listed = [x for x in (listed if isinstance(listed, list) else [listed]) if x is not None]
    if unlisted := sorted(eos_ids(model, tokenizer) - set(listed)):
        config.eos_token_id = [*listed, *unlisted]
    # Not save_pretrained, which refuses what generate accepts, such as a temperature while greedy.
    config.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])
    tokenizer.save_pretrained(folder)


def _write(folder: Path, model: Any, tokenizer: Any, **options: Any) -> None:
    inner = adapters.unwrapped(model)
    own, inner.generation_config = inner.generation_config, GenerationConfig()
    with quietly():
        try:
            model.save_pretrained(folder, **options)
        finally:
            inner.generation_config = own
        _save_for_generation(folder, inner, tokenizer)


def save_model(folder: Path, model: Any, tokenizer: Any) -> None:
    """Save `model`, with any adapter merged in, and its tokenizer. `model` is left as it is."""
    _write(folder, adapters.merged(model, to_cpu=True), tokenizer)


def save_adapter(folder: Path, model: Any, tokenizer: Any) -> None:
    """Save the adapter alone, for peft. A base model in a folder is named by its absolute path."""
    _write(folder, model, tokenizer, save_embedding_layers=False)
    for path in folder.rglob("adapter_config.json"):
        config = json.loads(path.read_text(encoding="utf-8"))
        if (base := config.get("base_model_name_or_path")) and Path(base).is_dir():
            config["base_model_name_or_path"] = str(Path(base).resolve())
            path.write_text(json.dumps(config, indent=2), encoding="utf-8")


def rehearse_saving(model: Any, tokenizer: Any, adapter: Any = None) -> None:
    """Do all of `save_model` but write the weights, so as to fail before training and not after."""
    try:
        plain = adapters.merged(model, to_cpu=True)
        with tempfile.TemporaryDirectory() as folder, quietly():
            _write(Path(folder), plain, tokenizer, state_dict={})
            GenerationConfig.from_pretrained(folder)
            if adapter is not None:
                save_adapter(Path(folder, "adapter"), adapter, tokenizer)
            with torch.device("meta"):
                reopened = type(plain)(type(plain.config).from_pretrained(folder))
    except (ValueError, TypeError, NotImplementedError, RuntimeError) as error:
        raise ValueError(f"the model could not be saved after training: {error}") from error
    if extra := plain.state_dict().keys() - reopened.state_dict().keys():
        warn(
            f"{type(plain).__name__} has no {min(extra)} of its own, so from_pretrained will "
            "leave that out of the saved model",
        )
