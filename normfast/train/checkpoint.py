"""All that a run needs to go on, in one safetensors file, so that one rename commits it.

Tensors are named `<part>/<parameter>`, for the parts `policy`, `reference`, `best` and Adam's
`step`, `exp_avg` and `exp_avg_sq`. The header's `normfast` entry is JSON, and its `crc32` entry
covers that and every tensor. Tensors are whole, and only the main process opens the file, so any
number of processes can resume it.
"""

import json
import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from normfast import storage
from normfast.notices import warn
from normfast.train import identity
from normfast.train.config import Settings
from normfast.train.interrupts import uninterrupted
from normfast.train.trainer import Trainer

FORMAT_VERSION = 2
_UNSTATED = {"kl_target": 0.0, "hold_guards": False}  # in a run from before these settings
_MOMENTS = ("exp_avg", "exp_avg_sq")


def _checksum(header: str, names: Iterable[str], read: Callable[[str], Tensor]) -> str:
    crc = zlib.crc32(header.encode())
    for name in sorted(names):
        crc = zlib.crc32(read(name).reshape(-1).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def _open(path: Path) -> tuple[Any, dict[str, Any]]:
    """Return the open file and its record."""
    try:
        file = safe_open(path, "pt")
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    header = (file.metadata() or {}).get("normfast", "")
    record = storage.parse_versioned(header, FORMAT_VERSION, path)
    record["settings"] = _UNSTATED | record["settings"]
    if record["format_version"] == 1:
        record["reward"] = re.sub(r"(?<!\S)norms(?=: )", "norms-v1", record["reward"])
    return file, record


class StoredRun(NamedTuple):
    """What a run that resumes keeps, in place of today's defaults."""

    reserved_prompts: int  # how many of its prompts it holds out
    hold_guards: bool
    has_first_judge: bool  # for this run, "norms" is "norms-v1"


def stored_run(path: Path) -> StoredRun | None:
    if not path.exists():
        return None
    record = _open(path)[1]
    judges = set(re.findall(r"(?<!\S)(norms|norms-v1): ", record["reward"]))
    return StoredRun(
        record.get("reserved_prompts", 0), record["settings"]["hold_guards"], judges == {"norms-v1"}
    )


class Checkpoint:
    def __init__(
        self, trainer: Trainer, path: Path, dev_prompts: Sequence[str], reserved_prompts: int
    ) -> None:
        self._trainer, self._path, self._reserved = trainer, path, reserved_prompts
        self._weights, self._processes = trainer.weights, trainer.processes
        self._dev_prompts, source = dev_prompts, self._weights.source
        self._identity = identity.digests(trainer.policy, trainer.prompts, dev_prompts)
        self._config = identity.config_values(source)
        settings = trainer.settings.record()
        own = self._identity, self._config, identity.frozen_digest(source, ()), settings
        if any(other != own for other in self._processes.gather(own)):
            raise ValueError("every process must be given the same model, prompts and settings")

    def tensors(self) -> dict[str, Tensor]:
        """Return the tensors to store, in the main process. If sharded, all must call it."""
        trainer, weights, tensors = self._trainer, self._weights, {}
        for name, master in weights.masters.items():
            parts = {"policy": master, "reference": weights.reference[name]}
            parts |= {"best": trainer.best[name]} if trainer.best else {}
            for part, own in (parts | trainer.optimizer.state.get(master, {})).items():
                whole = own if part == "step" else weights.whole(name, own)
                if self._processes.is_main:
                    tensors[f"{part}/{name}"] = whole.cpu().contiguous()
        return tensors

    def write(self, tensors: dict[str, Tensor]) -> None:
        record = {
            "format_version": FORMAT_VERSION,
            "settings": self._trainer.settings.record(),
            "identity": self._identity,
            "config": self._config,
            "reserved_prompts": self._reserved,
            "reward": self._trainer.rewards.name,
            "history": self._trainer.history,
        }
        header = json.dumps(record)
        metadata = {"normfast": header, "crc32": _checksum(header, tensors, tensors.__getitem__)}
        with storage.atomic(self._path) as draft:
            save_file(tensors, draft, metadata=metadata)

    def save(self) -> None:
        tensors = self.tensors()
        self._processes.on_main(lambda: self.write(tensors))

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(f"cannot resume {self._path.parent.parent}: {cause}")

    def _identity_in_version_1(self, stored: dict[str, str], trained: set[str]) -> dict[str, str]:
        """Return digests as in version 1, which trained only LoRA and stripped the prompts."""
        found = self._identity | {"model": identity.frozen_digest(self._weights.source, trained)}
        for name, texts in (("prompts", self._trainer.prompts), ("dev_prompts", self._dev_prompts)):
            stripped = [x if getattr(x, "messages", None) else x.strip() for x in texts]
            if storage.digest(stripped) == stored.get(name):
                found[name] = stored[name]
        return found

    def _is_its_model(self, trained: set[str]) -> bool:
        """Whether the trainable weights are as the run began, or as it left them in place."""
        given = dict(self._weights.source.named_parameters())
        if any(
            name not in given
            or self._file.get_slice(f"policy/{name}").get_shape() != list(given[name].shape)
            for name in trained
        ):
            return False

        def matches(part: str, name: str) -> bool:
            stored = self._file.get_tensor(f"{part}/{name}")
            return torch.equal(stored, given[name].detach().to("cpu", stored.dtype))

        parts = {key.partition("/")[0] for key in self._keys} & {"reference", "policy", "best"}
        is_new_adapter = self._weights.trainable.adapter is not None
        return is_new_adapter or any(all(matches(x, name) for name in trained) for x in parts)

    def _require_same_run(self, record: dict[str, Any], steps: int) -> None:
        trainer, given = self._trainer, self._identity
        settings = Settings().record() | record["settings"]
        for name, value in trainer.settings.record().items():
            if value != (saved := settings[name]):
                raise self._refusal(f"it was run with {name}={saved!r}, not {value!r}")
        trained = {key.removeprefix("policy/") for key in self._keys if key.startswith("policy/")}
        if record["format_version"] == 1:
            given = self._identity_in_version_1(record["identity"], trained)
        for name, digest in record["identity"].items():
            if given.get(name) != digest:
                raise self._refusal(f"pass the {name} that it was started with")
        if not self._is_its_model(trained):
            raise self._refusal("pass the model that it was started with")
        for key in identity.changed_values(stored := record.get("config", {}), self._config):
            raise self._refusal(f"the model had {key}={stored[key]!r}, not {self._config[key]!r}")
        if (done := len(record["history"])) > steps:
            raise self._refusal(f"it has made {done} steps, more than steps={steps}")
        if record["reward"] != trainer.rewards.name:  # a name is too little to refuse on
            message = f"resuming with the reward {trainer.rewards.name}, after {record['reward']}"
            warn(message)

    def _verify(self, steps: int) -> tuple[list[dict[str, float]], set[str]]:
        """Return the history and the tensors' names, if the file is sound and is of this run."""
        if not self._path.exists():
            return [], set()
        self._file, record = _open(self._path)
        self._keys, metadata = set(self._file.keys()), self._file.metadata()
        if record["format_version"] > 1 and metadata.get("crc32") != _checksum(
            metadata["normfast"], self._keys, self._file.get_tensor
        ):
            raise ValueError(f"{self._path} is damaged: its checksum does not match its contents")
        self._require_same_run(record, steps)
        return record["history"], self._keys

    def _read(self, part: str, name: str) -> Tensor:
        """Return this process's share, in fp32, on the device."""
        shape = [] if part == "step" else self._weights.parameters[name].shape
        whole = self._weights.masters[name].detach().new_empty(shape)
        if self._processes.is_main:
            whole.copy_(self._file.get_tensor(f"{part}/{name}"))
        self._processes.broadcast(whole)
        return whole.cpu() if part == "step" else self._weights.own(name, whole).clone()

    def _load(self, name: str, keys: set[str]) -> None:
        trainer, master = self._trainer, self._weights.masters[name]
        if f"policy/{name}" in keys:  # or else it starts to learn now, as after version 1
            master.copy_(self._read("policy", name))
            self._weights.reference[name].copy_(self._read("reference", name))
        if any(key.startswith("best/") for key in keys):
            best = self._read("best", name) if f"best/{name}" in keys else master.clone()
            trainer.best[name] = best.cpu()
        if f"step/{name}" in keys:
            state = {x: torch.empty_like(master).copy_(self._read(x, name)) for x in _MOMENTS}
            trainer.optimizer.state[master] = {"step": self._read("step", name), **state}

    @torch.no_grad()
    def restore(self, steps: int) -> None:
        """Bring a new trainer to the saved state, if there is one."""
        self._trainer.history, keys = self._processes.on_main(lambda: self._verify(steps))
        with uninterrupted():
            for name in self._weights.masters:
                self._load(name, keys)
            self._weights.publish()
        vars(self).pop("_file", None)  # an open file would hold its disk space once replaced
