"""Loading from the hub or a folder: safetensors only, and no remote code."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AutoTokenizer
from transformers.utils import logging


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


def load_model(
    auto_class: Any, name: str, dtype: torch.dtype = torch.float32, **overrides: Any
) -> tuple[Any, set[str]]:
    """The model, and the names of the weights that its files lacked."""
    with quietly():
        model, info = auto_class.from_pretrained(
            name,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            **overrides,
        )
    return model, set(info["missing_keys"])


def load_tokenizer(name: str) -> Any:
    return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
