"""CTranslate2 and llama.cpp's samplers, behind the calls that the workloads make."""

import copy
import ctypes
import importlib
import tempfile
import weakref
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from importlib import metadata
from typing import Any

import numpy as np
import torch
from torch import Tensor

from normfast.benchmarks.subject import Subject
from normfast.benchmarks.timing import Entry
from normfast.ops.cpu import release_threads

PACKAGES = {"CTranslate2": "ctranslate2", "llama.cpp": "llama-cpp-python"}


def installed() -> dict[str, str]:
    """Return the version of each optional peer that is here."""
    found = {peer: next(iter(metadata.distributions(name=x)), None) for peer, x in PACKAGES.items()}
    return {peer: package.version for peer, package in found.items() if package}


class CTranslate2:
    """A causal model, converted on first use, at torch's thread count.

    Once a process has more OpenMP threads than cores, even idle ones, they all sleep between
    products in place of spinning. That slows CTranslate2 threefold, and llama.cpp twofold. So its
    threads never exist beside torch's: for each call it is loaded and warmed up, off the clock.
    """

    def __init__(self, subject: Subject, compute_type: str) -> None:
        self._subject, self._compute_type = subject, compute_type
        self.can_run = "CTranslate2" in installed() and not subject.own.config.is_encoder_decoder

    @cached_property
    def _folder(self) -> tempfile.TemporaryDirectory[str]:
        converters, folder = (
            importlib.import_module("ctranslate2").converters,
            tempfile.TemporaryDirectory(),
        )
        converter = converters.TransformersConverter(self._subject.name)
        # Its own loader would open a pickle, and it deletes each layer that it has converted.
        converter.load_model = lambda *_, **__: copy.deepcopy(self._subject.model)
        converter.convert(folder.name, quantization=self._compute_type, force=True)
        return folder

    def entry(self, prompts: Tensor, new_tokens: int, settings: Mapping[str, Any]) -> Entry:
        tokens = list(map(self._subject.tokenizer.convert_ids_to_tokens, prompts.tolist()))

        def generate(generator: Any) -> Tensor:
            results = generator.generate_batch(
                tokens,
                min_length=new_tokens,
                max_length=new_tokens,
                include_prompt_in_result=False,  # so that it reads a prompt in one pass
                beam_size=settings.get("num_beams", 1),
                sampling_topk=settings.get("top_k", 1),
                sampling_topp=settings.get("top_p", 1),
            )
            return torch.tensor([result.sequences_ids[0] for result in results])

        def load() -> tuple[Any]:
            options = {"compute_type": self._compute_type, "intra_threads": torch.get_num_threads()}
            kind, folder = importlib.import_module("ctranslate2").Generator, self._folder.name
            release_threads()
            with ThreadPoolExecutor(1) as loader:  # whose OpenMP threads end with it
                generator = loader.submit(kind, folder, **options).result()
            generate(generator)
            return (generator,)

        return Entry(generate, load)


class LlamaSampler:
    """A chain of llama.cpp's samplers. It is not charged for laying the logits out its way."""

    _CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])

    def __init__(self, settings: Mapping[str, float]) -> None:
        self._settings = settings

    @cached_property
    def _llama(self) -> Any:
        return importlib.import_module("llama_cpp")

    @cached_property
    def _chain(self) -> Any:
        llama, settings = self._llama, self._settings
        chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
        weakref.finalize(self, llama.llama_sampler_free, chain)
        if "top_k" in settings:
            llama.llama_sampler_chain_add(chain, llama.llama_sampler_init_top_k(settings["top_k"]))
        if "top_p" in settings:
            top_p = llama.llama_sampler_init_top_p(settings["top_p"], 1)
            llama.llama_sampler_chain_add(chain, top_p)
        llama.llama_sampler_chain_add(chain, llama.llama_sampler_init_dist(0))
        return chain

    def lay_out(self, logits: Tensor) -> tuple[Any, list[Any]]:
        table = np.zeros(logits.shape, self._CANDIDATE)
        table["id"], table["logit"] = np.arange(logits.shape[1]), logits.numpy()
        starts = (row.ctypes.data_as(self._llama.llama_token_data_p) for row in table)
        return table, [self._llama.llama_token_data_array(x, table.shape[1], -1) for x in starts]

    def sample(self, table: Any, rows: list[Any]) -> Tensor:
        """Sample each row. `table` keeps alive the memory that `rows` point into."""
        for row in rows:
            self._llama.llama_sampler_apply(self._chain, ctypes.byref(row))
        return torch.tensor([row.data[row.selected].id for row in rows])
