"""The output folder of supervised training: a checkpoint while it runs, and then the result alone.

The tensors are `weight/`, and Adam's `step/`, `exp_avg/` and `exp_avg_sq/`, for each trained
parameter, and the states of dropout's generators in `generator/`.
"""

import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from normfast import storage, tensor_file
from normfast.interrupts import uninterrupted
from normfast.models import adapters, resuming

FORMAT_VERSION = 1


class JobFolder:
    def __init__(self, path: Path) -> None:
        self.path, self._scratch = path, path / "checkpoint"
        self.checkpoint = self._scratch / "supervised.safetensors"

    def _require_unused(self) -> None:
        if {*self.path.glob("[!.]*"), *self._scratch.glob("[!.]*")} - {self._scratch}:
            raise FileExistsError(f"{self.path} is not empty: choose another output_dir")

    @contextmanager
    def claimed(self, resume: bool) -> Iterator[None]:
        if not self.checkpoint.exists():
            self._require_unused()  # before anything is made in it
        lock_file = self._scratch / ".lock"
        with resuming.claimed(self.checkpoint, resume, self._require_unused, lock_file):
            try:
                yield
            finally:
                if not any(self._scratch.glob("[!.]*")):
                    shutil.rmtree(self._scratch, ignore_errors=True)  # NFS keeps the open lock

    def finish(self, write: Callable[[Path], None], record: str) -> None:
        """Replace the checkpoint by the folder that `write` makes. The file `record` lands last."""
        result = self._scratch / "result"
        if not result.exists():  # or else a kill came while its files were being moved
            with storage.atomic(result) as draft:
                write(draft)
        files = sorted(result.iterdir(), key=lambda x: (x.name == record, x.suffix == ".json"))
        for file in files:
            if (target := self.path / file.name).exists():
                raise FileExistsError(f"{target} was made meanwhile. See {result} instead")
        with uninterrupted():
            for file in files:
                file.rename(self.path / file.name)
            result.rmdir()
            self.checkpoint.unlink()


def generator_states(device: torch.device) -> dict[str, Tensor]:
    own = {"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {}
    return {"cpu": torch.get_rng_state(), **own}


class Checkpoint:
    """The state of a descent on `model`. A file that is damaged or is another run's is refused.

    Args:
        settings: what shapes the run, by the name of its argument.
        inputs: the run's data as JSON values, by the name under which a refusal asks for them.
        seconds: the time between checkpoints.

    Attributes:
        steps: how many steps the file holds.
        notes: JSON values that the caller wants back when the run resumes.
    """

    def __init__(
        self,
        path: Path,
        model: Any,
        settings: Mapping[str, Any],
        inputs: Mapping[str, Any],
        seconds: float,
    ) -> None:
        self._path, self._model, self._seconds = path, model, seconds
        self._trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        digests = {name: storage.digest(value) for name, value in inputs.items()}
        digests |= {"model": self._digest(), "adapter": storage.digest(adapters.scalings(model))}
        config = resuming.config_values(model)
        self._record = {"settings": dict(settings), "identity": digests, "config": config}
        self.steps, self._saved_at = 0, time.monotonic()
        self.notes: dict[str, Any] = {}
        if path.exists():
            (file := tensor_file.TensorFile(path, FORMAT_VERSION)).verify()
            stored = file.record
            if digests["model"] == stored["latest_model"]:  # it was trained in place
                digests["model"] = stored["identity"]["model"]
            resuming.require_same(path, stored, self._record)
            self.steps, self.notes = stored["steps"], stored["notes"]

    def _digest(self) -> str:
        return storage.weights_digest(self._model.parameters())

    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self._seconds

    def save(
        self, steps: int, optimizer: torch.optim.Optimizer, generators: Mapping[str, Tensor]
    ) -> None:
        tensors = {f"generator/{name}": state for name, state in generators.items()}
        for name, parameter in self._trained.items():
            parts = {"weight": parameter, **optimizer.state.get(parameter, {})}
            tensors |= {
                f"{part}/{name}": x.detach().cpu().contiguous() for part, x in parts.items()
            }
        progress = {"steps": steps, "latest_model": self._digest(), "notes": self.notes}
        record = {"format_version": FORMAT_VERSION, **self._record, **progress}
        tensor_file.write(self._path, tensors, record)
        self.steps, self._saved_at = steps, time.monotonic()

    @torch.no_grad()
    def restore(self, optimizer: torch.optim.Optimizer) -> None:
        """Bring the model, a new optimizer and the generators to any saved state."""
        if not self.steps:
            return
        file, device = tensor_file.TensorFile(self._path, FORMAT_VERSION), self._model.device

        def read(name: str, part: str) -> Tensor:
            return file.read(f"{part}/{name}").to(device, copy=True)

        with uninterrupted():
            for name, parameter in self._trained.items():
                parameter.copy_(read(name, "weight"))
                if f"step/{name}" in file.names:  # or else it has had no gradient yet
                    optimizer.state[parameter] = resuming.adam_state(parameter, partial(read, name))
        torch.set_rng_state(file.read("generator/cpu"))
        if device.type == "cuda" and "generator/cuda" in file.names:
            torch.cuda.set_rng_state(file.read("generator/cuda"), device)
