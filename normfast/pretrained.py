"""Models from the hub or a folder, and to one: safetensors only, and no remote code."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer
from transformers.utils import logging

from normfast.devices import Device, choose_device
from normfast.quantization import is_quantized


@contextmanager
def quietly() -> Iterator[None]:
    """Hold back transformers' bars and load reports, which announce every new head as a fault."""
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
    """Refuse a missing folder, which transformers would take for a name on the hub."""
    path = Path(name)
    is_path = name.startswith((".", "~", os.sep)) or name.count("/") > 1
    if is_path and not path.is_dir():
        raise FileNotFoundError(f"there is no folder {name!r}: give a model's folder or hub name")
    if (path / "model/config.json").is_file() and not (path / "config.json").is_file():
        raise FileNotFoundError(f"{name} is a run's folder: its model is {path / 'model'}")
    return name


def load_config(name: str) -> Any:
    return AutoConfig.from_pretrained(_located(name), trust_remote_code=False)


def load_model(
    auto_class: Any, name: str, dtype: torch.dtype = torch.float32, **overrides: Any
) -> tuple[Any, set[str]]:
    """The model, and the names of the weights that its files lacked."""
    with quietly():
        model, info = auto_class.from_pretrained(
            _located(name),
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            **overrides,
        )
    return model, set(info["missing_keys"])


def load_generator(name: str, dtype: torch.dtype = torch.float32) -> Any:
    """A causal model or an encoder-decoder."""
    kind = AutoModelForSeq2SeqLM if load_config(name).is_encoder_decoder else AutoModelForCausalLM
    model, missing = load_model(kind, name, dtype)
    if missing:
        raise ValueError(f"{name} is not a language model: it lacks {min(missing)}")
    return model


def load_tokenizer(name: str) -> Any:
    return AutoTokenizer.from_pretrained(_located(name), trust_remote_code=False)


def load_causal(model: Any, tokenizer: Any, device: Device) -> tuple[Any, Any]:
    """An fp32 model and its tokenizer. A loaded model moves only if `device` is given."""
    if isinstance(model, str | os.PathLike):
        name, device = os.fspath(model), choose_device(device)
        model, missing = load_model(AutoModelForCausalLM, name)
        if missing:
            raise ValueError(f"{name} is not a causal language model: it lacks {min(missing)}")
        tokenizer = name if tokenizer is None else tokenizer
    elif tokenizer is None:
        raise ValueError("a loaded model needs its tokenizer: pass tokenizer=")
    elif is_quantized(model):
        raise ValueError("an int8 model is for generation: pass the one that it was made from")
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = load_tokenizer(os.fspath(tokenizer))
    if model.dtype != torch.float32:
        warnings.warn(f"converting the model from {model.dtype} to float32", stacklevel=3)
        model.float()
    return model if device is None else model.to(choose_device(device)), tokenizer


def encode(model: Any, tokenizer: Any, texts: Sequence[str], special: bool) -> list[list[int]]:
    encoded = list(tokenizer(list(texts), add_special_tokens=special, verbose=False).input_ids)
    for text, ids in zip(texts, encoded, strict=True):
        if (text.strip() and not ids) or max(ids, default=0) >= model.config.vocab_size:
            raise ValueError(f"the tokenizer does not match the model, on {text[:60]!r}")
    return encoded


def chat_texts(tokenizer: Any, chats: Sequence[Any]) -> list[str]:
    """Each list of messages in the tokenizer's template, which has its own special tokens."""
    if not tokenizer.chat_template:
        raise ValueError(
            "the prompts are chats, and the tokenizer has no chat template: "
            "use an instruction-tuned model, or plain text"
        )
    try:
        return list(
            tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
        )
    except TemplateError as error:
        raise ValueError(f"the model's chat template refuses a prompt: {error}") from error


def vocab_size(model: Any, tokenizer: Any) -> int:
    """A head may be padded beyond the tokenizer. Its spare ids are no part of the distribution."""
    return int(min(len(tokenizer), model.config.vocab_size))


def opening_ids(tokenizer: Any) -> list[int]:
    """The BOS token, if the tokenizer puts one before a text."""
    return [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]


def eos_ids(model: Any, tokenizer: Any) -> set[int]:
    listed = model.generation_config.eos_token_id
    return {tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])} - {None}


def name_of(model: Any) -> str:
    return str(model.name_or_path or type(model).__name__)


def save(folder: Path, model: Any, tokenizer: Any) -> None:
    if hasattr(model, "merge_and_unload"):  # peft: save what plain transformers opens
        model = deepcopy(model).merge_and_unload()
    with quietly():
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
