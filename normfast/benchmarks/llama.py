"""llama.cpp as a peer for whole generation, on a GGUF file written from the same weights."""

import ctypes
import importlib
import logging
import tempfile
import weakref
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from normfast.benchmarks.subject import Subject

FILE_TYPES = {"float32": "F32", "bfloat16": "F16", "float16": "F16", "int8": "Q8_0", "int4": "Q4_0"}
_ARCHITECTURES = {"llama": "LLAMA", "qwen2": "QWEN2", "qwen3": "QWEN3"}


def can_convert(config: Any) -> bool:
    return config.model_type in _ARCHITECTURES and config.rope_parameters["rope_type"] == "default"


def _write_gguf(model: Any, path: Path, dtype: torch.dtype) -> None:
    """Write the weights and no tokenizer, since llama.cpp is given token ids."""
    gguf, config = importlib.import_module("gguf"), model.config
    architecture, dim = (
        gguf.MODEL_ARCH[_ARCHITECTURES[config.model_type]],
        model.model.layers[0].self_attn.head_dim,
    )
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    for name, value in {
        "tokenizer_model": "none",
        "vocab_size": config.vocab_size,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "block_count": config.num_hidden_layers,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "key_length": dim,
        "value_length": dim,
        "rope_dimension_count": dim,
        "rope_freq_base": config.rope_parameters["rope_theta"],
        "layer_norm_rms_eps": config.rms_norm_eps,
    }.items():
        getattr(writer, f"add_{name}")(value)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, values in model.named_parameters():
        if config.model_type == "llama" and ("q_proj" in name or "k_proj" in name):
            # There a rotary pair is adjacent, and here it is half a head apart.
            values = values.unflatten(0, (-1, 2, dim // 2)).transpose(1, 2).flatten(0, 2)
        values = values.to(dtype if values.dim() == 2 else torch.float32)
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaCpp:
    """A causal model, converted and quantised on first use, at torch's thread count."""

    def __init__(self, subject: Subject, file_type: str) -> None:
        self._subject, self._file_type = subject, file_type
        self._contexts: dict[tuple[int, int, bool], Any] = {}

    @cached_property
    def _llama(self) -> Any:
        llama = importlib.import_module("llama_cpp")
        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL + 1)
        return llama

    @cached_property
    def _model(self) -> Any:
        llama, options = self._llama, self._llama.llama_model_default_params()
        with tempfile.TemporaryDirectory() as folder:  # a mapped file outlives its name
            path = Path(folder, "floats.gguf")
            dtype = torch.float32 if self._file_type == "F32" else torch.float16
            _write_gguf(self._subject.own, path, dtype)
            if self._file_type.startswith("Q"):
                settings, source = llama.llama_model_quantize_default_params(), path
                settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{self._file_type}")
                path = source.with_stem("quantized")
                llama.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(settings))
            if not (model := llama.llama_model_load_from_file(bytes(path), options)):
                raise RuntimeError(f"llama.cpp could not load the model as {self._file_type}")
        weakref.finalize(self, llama.llama_model_free, model)
        return model

    def _context(self, rows: int, length: int, flash: bool) -> Any:
        """Return an empty KV cache, which is allocated only once."""
        llama, key = self._llama, (rows, length, flash)
        if key not in self._contexts:
            options = llama.llama_context_default_params()
            options.n_seq_max, options.n_ctx = rows, rows * (length + -length % 256)
            options.n_batch, options.flash_attn_type = rows * length, int(flash)
            options.n_threads = options.n_threads_batch = torch.get_num_threads()
            self._contexts[key] = llama.llama_init_from_model(self._model, options)
            if not self._contexts[key]:
                raise RuntimeError("llama.cpp could not make a context")
            weakref.finalize(self, llama.llama_free, self._contexts[key])
        llama.llama_memory_clear(llama.llama_get_memory(self._contexts[key]), False)
        return self._contexts[key]

    def generate(self, prompts: Tensor, new_tokens: int, flash: bool) -> Tensor:
        """Return the greedy tokens after [rows, length] prompts, with EOS banned."""
        llama, (rows, length) = self._llama, prompts.shape
        context, banned = self._context(rows, length + new_tokens, flash), self._subject.eos_ids
        batch, shape = llama.llama_batch_init(rows * length, 0, 1), (rows, self._subject.vocab)
        unread, start, chosen = prompts.numpy(), 0, []
        for _ in range(new_tokens):
            batch.n_tokens, count = unread.size, unread.shape[1]
            for i, token in enumerate(unread.flatten().tolist()):
                row, column = divmod(i, count)
                batch.token[i], batch.pos[i] = token, start + column
                batch.n_seq_id[i], batch.seq_id[i][0], batch.logits[i] = 1, row, column + 1 == count
            if llama.llama_decode(context, batch):
                raise RuntimeError("llama.cpp could not decode")
            logits = np.ctypeslib.as_array(llama.llama_get_logits(context), shape)
            logits[:, banned] = -np.inf
            chosen.append(unread := logits.argmax(1)[:, None])
            start += count
        llama.llama_batch_free(batch)
        return torch.from_numpy(np.hstack(chosen))
