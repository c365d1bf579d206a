"""Tensors and a record of ours in one safetensors file, so that one rename commits both.

The header's `normfast` entry is the record, as JSON. Its `crc32` entry covers that and each tensor.
"""

import json
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from normfast import storage


def _checksum(header: str, names: Iterable[str], read: Callable[[str], Tensor]) -> str:
    crc = zlib.crc32(header.encode())
    for name in sorted(names):
        crc = zlib.crc32(read(name).reshape(-1).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def write(path: Path, tensors: dict[str, Tensor], record: Mapping[str, Any]) -> None:
    """Write contiguous CPU tensors, and a record that has a `format_version`."""
    header = json.dumps(record)
    metadata = {"normfast": header, "crc32": _checksum(header, tensors, tensors.__getitem__)}
    with storage.atomic(path) as draft:
        save_file(tensors, draft, metadata=metadata)


class TensorFile:
    """An open file of a format up to `newest`. It holds its disk space, even once replaced."""

    def __init__(self, path: Path, newest: int) -> None:
        try:
            self._file = safe_open(path, "pt")
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged: {error}") from error
        self._path, self._metadata = path, self._file.metadata() or {}
        self.record = storage.parse_versioned(self._metadata.get("normfast", ""), newest, path)
        self.names: set[str] = set(self._file.keys())

    def read(self, name: str) -> Tensor:
        return self._file.get_tensor(name)  # type: ignore[no-any-return]

    def verify(self) -> None:
        """Read the whole file, and refuse it if it is not as it was written."""
        found = _checksum(self._metadata["normfast"], self.names, self.read)
        if found != self._metadata.get("crc32"):
            raise ValueError(f"{self._path} is damaged: its checksum does not match its contents")
