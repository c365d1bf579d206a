"""The trainable parameters: in the model that runs, as fp32 masters, and as the reference."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.utils import get_total_norm

from normfast.devices import choose_device
from normfast.distributed import ProcessGroup
from normfast.models import adapters, structure
from normfast.models.wrappers import unwrap_copy
from normfast.train.trainable import Trainable

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def _local(tensor: Tensor) -> Tensor:
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


class Weights:
    """Trains the `source` model in place. Its parameters are the masters, which Adam updates."""

    def __init__(self, source: Any, trainable: Trainable, processes: ProcessGroup) -> None:
        self.source, self.trainable, self.processes = source, trainable, processes
        self.sharded: set[str] = set()
        ties = adapters.transposed_names(source).items()
        self._transposes = {name: of for name, of in ties if of in trainable.names}
        names = [name for name in trainable.names if name not in self._transposes]
        self.model = self._place()
        self._tie(self.model)
        self.parameters = {name: self.model.get_parameter(name) for name in names}
        self.masters = {name: self._master(name) for name in names}
        self.reference = {name: _local(p).clone() for name, p in self.parameters.items()}
        self._trained = {name: p.data for name, p in self.parameters.items()}
        masks, device = trainable.masks.items(), self.model.device
        self._masks = {name: self.own(name, mask).to(device) for name, mask in masks}

    def _place(self) -> Any:
        for name, parameter in self.source.named_parameters():
            parameter.requires_grad_(name in self.trainable.names)
        return self.source

    def _master(self, name: str) -> Tensor:
        return self.source.get_parameter(name)  # type: ignore[no-any-return]

    def _tie(self, model: Any) -> None:
        """Make each tied transpose a view of its weight, which alone has a master."""
        for name, of in self._transposes.items():
            model.get_parameter(name).data = model.get_parameter(of).data.T

    def own(self, name: str, whole: Tensor) -> Tensor:
        """Return this process's part of a tensor that has the parameter's shape."""
        each = -(-len(whole) // self.processes.size) if name in self.sharded else None
        return whole if each is None else whole[self.processes.rank * each :][:each]

    def whole(self, name: str, own: Tensor) -> Tensor:
        """Gather the whole tensor from each process's part. Every process must call it."""
        if name not in self.sharded:
            return own.detach()
        p = self.parameters[name]
        parts = own.detach().to(p.device), p.device_mesh, p.placements
        return DTensor.from_local(*parts, shape=p.shape, stride=p.stride()).full_tensor()

    def is_reference(self) -> bool:
        same = (torch.equal(_local(p), self.reference[name]) for name, p in self.parameters.items())
        return not self.processes.any(not all(same))

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        try:
            self._use_reference()
            yield
        finally:
            self.publish()

    def _use_reference(self) -> None:
        for name, parameter in self.parameters.items():
            parameter.data = self.reference[name]
        self._tie(self.model)

    def collect(self) -> None:
        """Add a backward pass's gradients to the masters'."""
        for name, of in self._transposes.items():
            transpose, weight = self.model.get_parameter(name), self.parameters[of]
            weight.grad, transpose.grad = weight.grad + transpose.grad.T, None

    def publish(self) -> None:
        """Make the model run on the trained weights, whatever state Ctrl-C has left it in."""
        for name, parameter in self.parameters.items():
            parameter.data = self._trained[name]
        self._tie(self.model)

    def write_back(self) -> None:
        """Give the source model the masters' values."""

    @torch.no_grad()
    def load(self, values: Mapping[str, Tensor]) -> None:
        for name, master in self.masters.items():
            master.copy_(values[name])
        self.publish()

    def reduce_gradients(self, scale: float) -> Tensor:
        """Sum them over the processes, divide by the loss's `scale`, and return their norm."""
        grads = {}
        for name, master in self.masters.items():
            grad = torch.zeros_like(master) if master.grad is None else master.grad
            if (factor := (self.processes.size if name in self.sharded else 1) / scale) != 1:
                grad.mul_(factor)  # FSDP has taken a mean
            if name in self._masks:  # Adam leaves a weight alone whose gradient is always 0
                grad.mul_(self._masks[name])
            grads[name] = master.grad = grad
        replicated = [grad for name, grad in grads.items() if name not in self.sharded]
        self.processes.sum(replicated)
        norm = get_total_norm(replicated)
        if self.sharded:
            squares = get_total_norm([grads[n] for n in grads if n in self.sharded]) ** 2
            self.processes.sum([squares])
            norm = (norm**2 + squares).sqrt()
        return norm


class CopiedWeights(Weights):
    """Trains a copy on the device, which may be in half precision, and have its blocks sharded.

    The source stays whole, in fp32 and where it is, so a frozen weight is never rounded for good.
    """

    def __init__(
        self,
        source: Any,
        trainable: Trainable,
        processes: ProcessGroup,
        dtype: torch.dtype,
        shard: bool,
    ) -> None:
        self._device = (
            source.device if processes.device is None else choose_device(processes.device)
        )
        self._dtype, self._shard = dtype, shard
        super().__init__(source, trainable, processes)

    def _place(self) -> Any:
        source, trained = self.source, set(self.trainable.names)
        later = set(structure.find_blocks(source).parameters()) if self._shard else set()
        copies = {}
        for name, p in source.named_parameters():
            values = p.data.to(p.device if p in later else self._device, self._dtype)
            copies[id(p)] = nn.Parameter(
                values.clone() if name in trained else values, name in trained
            )
            self.sharded |= {name} if p in later and name in trained else set()
        model = adapters.deep_copy(source, copies)
        unwrap_copy(model, source)
        if self._shard:  # this moves a block at a time, so the device never holds them all
            for block in structure.find_blocks(model):
                fully_shard(block, mesh=self.processes.mesh, reshard_after_forward=True)
        return model.to(self._device)

    def _master(self, name: str) -> Tensor:
        whole = self.source.get_parameter(name).detach()
        return self.own(name, whole).to(self._device, copy=True)

    def _use_reference(self) -> None:
        for name, parameter in self.parameters.items():
            _local(parameter).copy_(self.reference[name])

    def collect(self) -> None:
        super().collect()
        for name, parameter in self.parameters.items():
            if parameter.grad is not None:
                master, grad, parameter.grad = self.masters[name], _local(parameter.grad), None
                master.grad = grad.float() if master.grad is None else master.grad.add_(grad)

    def publish(self) -> None:
        for name, parameter in self.parameters.items():
            _local(parameter).copy_(self.masters[name])

    def write_back(self) -> None:
        for name, master in self.masters.items():
            self.source.get_parameter(name).data.copy_(self.whole(name, master))
        self._tie(self.source)
