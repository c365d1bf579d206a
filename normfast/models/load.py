"""The one reader of models: a hub name, a model's folder, an adapter's folder or a run's.

It opens only safetensors, and runs no remote code.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    GenerationConfig,
)
from transformers.utils import cached_file, logging

from normfast.devices import Device, choose_device
from normfast.models import adapters, internals, quantized_store
from normfast.models.quantized_layers import quantized_bits
from normfast.notices import warn


@contextmanager
def quietly() -> Iterator[None]:
    """Hold back transformers' bars and load reports, which report every new head as a problem."""
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _located(name: str) -> str:
    """Return a run's model for a run. Refuse a missing folder, which would be sought on the hub."""
    path = Path(name)
    is_path = name.startswith((".", "~", os.sep)) or name.count("/") > 1
    if is_path and not path.is_dir():
        raise FileNotFoundError(f"there is no folder {name!r}: give a model's folder or hub name")
    if (path / "model/config.json").is_file() and not (path / "config.json").is_file():
        return str(path / "model")
    return name


def _find(name: str, file: str) -> str | None:
    """Return the path of a model's file, which is downloaded if need be, or None."""
    with suppress(OSError):
        return cached_file(name, file)  # type: ignore[no-any-return]
    return None


def _require_adapter_weights(name: str) -> None:
    if not _find(name, adapters.WEIGHTS):  # a pickle would be tried next
        raise FileNotFoundError(f"{name} has no {adapters.WEIGHTS}")


def _adapter_base(name: str) -> str | None:
    """Return the model that `name` is an adapter for, or None if it is not an adapter."""
    if (path := _find(name, "adapter_config.json")) is None:
        return None
    _require_adapter_weights(name)
    if _find(name, "config.json"):
        return name
    base = json.loads(Path(path).read_text(encoding="utf-8")).get("base_model_name_or_path")
    if not base or not _find(base, "config.json"):
        raise FileNotFoundError(
            f"{name} is an adapter, and its base model ({base or 'unnamed'}) cannot be found: "
            "set base_model_name_or_path in its adapter_config.json"
        )
    return str(base)


def load_config(name: str) -> Any:
    name = _located(name)
    return AutoConfig.from_pretrained(_adapter_base(name) or name, trust_remote_code=False)


def _resize_for_adapter(model: Any, name: str) -> None:
    """Give `model` the size of any embeddings that the adapter stores, to take their values."""
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    keys = {f"{adapters.PREFIX}{path}.weight" for path, x in model.named_modules() if x in tables}
    with safe_open(_find(name, adapters.WEIGHTS), "pt") as file:
        stored = [key for key in file.keys() if adapters.plain_name(key) in keys]  # noqa: SIM118
        rows = file.get_slice(stored[0]).get_shape()[0] if stored else None
    if rows not in (None, len(tables[0].weight)):
        with torch.random.fork_rng(devices=[]):
            model.resize_token_embeddings(rows, mean_resizing=False)


def load_adapter(model: Any, name: str, *, trainable: bool = False) -> Any:
    """Return `model` inside peft's wrapper, with the adapter that is stored as `name`."""
    from peft import PeftModel

    _require_adapter_weights(name)
    with torch.random.fork_rng(devices=[]):  # its weights are drawn, then overwritten
        return PeftModel.from_pretrained(model, name, is_trainable=trainable, torch_device="cpu")


def load_quantized(name: str | os.PathLike[str]) -> Any:
    """Load a model that `quantize` made and its `save_pretrained` wrote.

    Args:
        name: a folder or a hub name.

    Returns:
        The model, on the CPU, with the logits that it had.

    Raises:
        FileNotFoundError: there is no quantised model there.
        ValueError: its file is damaged, or is from a later release.

    Example:
        ```python
        normfast.quantize(model, bits=4).save_pretrained("runs/int4")
        small = normfast.load_quantized("runs/int4")
        ```
    """
    name = _located(os.fspath(name))
    if (path := _find(name, quantized_store.FILE)) is None:
        raise FileNotFoundError(f"{name} has no {quantized_store.FILE}, so it is not quantised")
    with quietly():
        model = quantized_store.read_quantized(Path(path), load_config(name))
    if _find(name, "generation_config.json"):
        model.generation_config = GenerationConfig.from_pretrained(name)
    return model


def _quantized_as(auto_class: Any, name: str) -> Any:
    model = load_quantized(name)
    with torch.device("meta"), quietly():
        wanted = type(auto_class.from_config(model.config, trust_remote_code=False))
    if type(model) is not wanted:
        raise ValueError(f"{name} is a quantised {type(model).__name__}, not a {wanted.__name__}")
    return model


def load_model(
    auto_class: Any, name: str, dtype: torch.dtype | str = torch.float32, **overrides: Any
) -> tuple[Any, set[str]]:
    """Return the model, and the names of the weights that were drawn at random for want of any."""
    name = _located(name)
    if _find(name, quantized_store.FILE):
        if overrides:  # they are for a new head
            raise ValueError(f"{name} is quantised: train the model that it was made from")
        return _quantized_as(auto_class, name), set()
    base = _adapter_base(name)
    with quietly():
        model, info = auto_class.from_pretrained(
            base or name,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            **overrides,
        )
    drawn = {*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])}
    if base in (None, name):  # transformers attaches an adapter that lies beside its model
        return model, drawn
    if _find(name, "generation_config.json"):
        model.generation_config = GenerationConfig.from_pretrained(name)
    _resize_for_adapter(model, name)
    model = load_adapter(model, name)
    model.name_or_path = name  # on the wrapper: the model inside keeps its own
    return model, drawn - adapters.replaced_names(model)


def load_generator(name: str, dtype: torch.dtype | str = torch.float32) -> Any:
    """Load a causal model or an encoder-decoder."""
    kind = AutoModelForSeq2SeqLM if load_config(name).is_encoder_decoder else AutoModelForCausalLM
    model, missing = load_model(kind, name, dtype)
    if missing:
        raise ValueError(f"{name} is not a language model: it lacks {min(missing)}")
    return model


def load_tokenizer(name: str) -> Any:
    """Load a model's tokenizer. An adapter that has none uses its base model's."""
    name = _located(name)
    if not _find(name, "tokenizer_config.json"):
        name = _adapter_base(name) or name
    return AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def load_causal(model: Any, tokenizer: Any, device: Device) -> tuple[Any, Any]:
    """Return an fp32 model and its tokenizer. A loaded model moves only if `device` is given."""
    if isinstance(model, str | os.PathLike):
        name, device = os.fspath(model), choose_device(device)
        model, missing = load_model(AutoModelForCausalLM, name)
        if missing:
            raise ValueError(f"{name} is not a causal language model: it lacks {min(missing)}")
        tokenizer = name if tokenizer is None else tokenizer
    elif tokenizer is None:
        raise ValueError("a loaded model needs its tokenizer: pass tokenizer=")
    if bits := quantized_bits(model):
        raise ValueError(
            f"an int{bits} model is for generation: pass the one that it was made from"
        )
    model = internals.uncompiled(model)
    adapters.require_mergeable(model)
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = load_tokenizer(os.fspath(tokenizer))
    if model.dtype != torch.float32:
        warn(f"converting the model from {model.dtype} to float32")
        model.float()
    return model if device is None else model.to(choose_device(device)), tokenizer


def name_of(model: Any) -> str:
    return str(model.name_or_path or type(model).__name__)
