"""The CUDA back end."""

import importlib
from typing import Any

import torch
from torch import Tensor

from normfast.ops.native import Native


class Cuda(Native):
    name = "cuda"

    def __init__(self) -> None:
        self._module = importlib.import_module("normfast._cuda")
        self._kernels = self._module.Kernels()

    def _run(self, kernel: Any, like: Tensor, offers: int | None, *arguments: Any) -> None:
        # torch's allocator hands this memory out again only to later work on the same stream.
        size = 0 if offers is None else self._module.workspace_bytes(*like.shape, offers)
        workspace, index = like.new_empty(size, dtype=torch.uint8), like.get_device()
        with torch.cuda.device(index):
            stream = torch.cuda.current_stream(like.device).cuda_stream
            kernel(*arguments, (index, stream, workspace.data_ptr()))
