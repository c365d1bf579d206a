"""All that a run needs to go on, in one safetensors file, so that one rename commits it.

Tensors are named `<part>/<parameter>`, for the parts `policy`, `reference`, `best` and Adam's
`step`, `exp_avg` and `exp_avg_sq`. The header's `normfast` entry is JSON. Tensors are whole, and
only the main process opens the file, so any number of processes can resume it.
"""

import json
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from normfast import storage
from normfast.settings import Settings
from normfast.train.trainer import Trainer

FORMAT_VERSION = 1
_MOMENTS = ("exp_avg", "exp_avg_sq")


class Checkpoint:
    def __init__(self, trainer: Trainer, path: Path, dev_prompts: Sequence[str]) -> None:
        self._trainer, self._path = trainer, path
        self._weights, self._world = trainer.weights, trainer.world
        named = dict(sorted(self._weights.source.named_parameters()))
        frozen = (p for name, p in named.items() if name not in self._weights.masters)
        self._identity = {
            "model": storage.weights_digest(frozen),
            "prompts": storage.digest(list(trainer.prompts)),
            **({"dev_prompts": storage.digest(list(dev_prompts))} if dev_prompts else {}),
        }
        own = self._identity, storage.weights_digest(named.values()), trainer.settings
        if any(other != own for other in self._world.gather(own)):
            raise ValueError("every process must be given the same model, prompts and settings")

    def tensors(self) -> dict[str, Tensor]:
        """Empty in all but the main process. If weights are sharded, all must call it."""
        trainer, weights, tensors = self._trainer, self._weights, {}
        for name, master in weights.masters.items():
            parts = {"policy": master, "reference": weights.reference[name]}
            parts |= {"best": trainer.best[name]} if trainer.best else {}
            for part, own in (parts | trainer.optimizer.state.get(master, {})).items():
                whole = own if part == "step" else weights.whole(name, own)
                if self._world.is_main:
                    tensors[f"{part}/{name}"] = whole.cpu().contiguous()
        return tensors

    def write(self, tensors: dict[str, Tensor]) -> None:
        record = {
            "format_version": FORMAT_VERSION,
            "settings": asdict(self._trainer.settings),
            "identity": self._identity,
            "reward": self._trainer.rewards.name,
            "history": self._trainer.history,
        }
        with storage.atomic(self._path) as draft:
            save_file(tensors, draft, metadata={"normfast": json.dumps(record)})

    def save(self) -> None:
        tensors = self.tensors()
        self._world.on_main(lambda: self.write(tensors))

    def _require_same_run(self, record: dict[str, Any], steps: int) -> None:
        trainer, refusal = self._trainer, f"cannot resume {self._path.parent.parent}"
        for name, saved in asdict(Settings(**record["settings"])).items():
            if (given := getattr(trainer.settings, name)) != saved:
                raise ValueError(f"{refusal}: it was run with {name}={saved!r}, not {given!r}")
        for name, digest in self._identity.items():
            if record["identity"][name] != digest:
                raise ValueError(f"{refusal}: pass the {name} that it was started with")
        if (done := len(record["history"])) > steps:
            raise ValueError(f"{refusal}: it has made {done} steps, more than steps={steps}")
        if record["reward"] != trainer.rewards.name:  # a name is too little to refuse on
            message = f"resuming with the reward {trainer.rewards.name}, after {record['reward']}"
            warnings.warn(message, stacklevel=2)

    def _open(self, steps: int) -> tuple[list[dict[str, float]], set[str]]:
        """The history and the tensors' names, if it is of the same run and not past `steps`."""
        if not self._path.exists():
            return [], set()
        try:
            self._file = file = safe_open(self._path, "pt")
        except SafetensorError as error:
            raise ValueError(f"{self._path} is damaged: {error}") from error
        header, keys = (file.metadata() or {}).get("normfast", ""), set(file.keys())
        record = storage.parse_versioned(header, FORMAT_VERSION, self._path)
        self._require_same_run(record, steps)
        shapes = {key: file.get_slice(key).get_shape() for key in keys if key.startswith("policy/")}
        if shapes != {f"policy/{name}": self._shape(name) for name in self._weights.masters}:
            run = self._path.parent.parent
            raise ValueError(f"cannot resume {run}: pass the model that it was started with")
        return record["history"], keys

    def _shape(self, name: str) -> list[int]:
        return list(self._weights.parameters[name].shape)

    def _read(self, part: str, name: str) -> Tensor:
        """This process's share, in fp32, on the device."""
        shape = [] if part == "step" else self._shape(name)
        whole = self._weights.masters[name].detach().new_empty(shape)
        if self._world.is_main:
            whole.copy_(self._file.get_tensor(f"{part}/{name}"))
        self._world.broadcast(whole)
        return whole.cpu() if part == "step" else self._weights.own(name, whole).clone()

    @torch.no_grad()
    def restore(self, steps: int) -> None:
        """Bring a new trainer to the saved state, if there is one."""
        trainer, weights = self._trainer, self._weights
        trainer.history, keys = self._world.on_main(lambda: self._open(steps))
        for name, master in weights.masters.items() if keys else ():
            master.copy_(self._read("policy", name))
            weights.reference[name].copy_(self._read("reference", name))
            if f"best/{name}" in keys:
                trainer.best[name] = self._read("best", name).cpu()
            if f"step/{name}" in keys:
                state = {x: torch.empty_like(master).copy_(self._read(x, name)) for x in _MOMENTS}
                trainer.optimizer.state[master] = {"step": self._read("step", name), **state}
        vars(self).pop("_file", None)  # an open file would hold its disk space once replaced
        weights.publish()
