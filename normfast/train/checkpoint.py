"""All that a run needs to go on, in one safetensors file, so that one rename commits it.

Tensors are named `<part>/<parameter>`, for the parts `policy`, `reference`, `best` and Adam's
`step`, `exp_avg` and `exp_avg_sq`. They are whole, and only the main process opens the file, so any
number of processes can resume it.
"""

import re
from collections.abc import Sequence
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfast import storage, tensor_file
from normfast.interrupts import uninterrupted
from normfast.models import resuming
from normfast.notices import warn
from normfast.train import identity
from normfast.train.config import Settings
from normfast.train.trainer import Trainer

FORMAT_VERSION = 2
_UNSTATED = {"kl_target": 0.0, "hold_guards": False}  # in a run from before these settings


def _open(path: Path) -> tensor_file.TensorFile:
    """Open the file, and fill in what the record of an earlier release lacks."""
    file = tensor_file.TensorFile(path, FORMAT_VERSION)
    record = file.record
    record["settings"] = Settings().record() | _UNSTATED | record["settings"]
    # Such a run rendered its chats with the day's date, so it goes on with that of its last step.
    started = datetime.fromtimestamp(path.stat().st_mtime).isoformat()
    unstated = {"config": {}, "reserved_prompts": 0, "started": started, "earlier_rewards": []}
    file.record = unstated | record
    if record["format_version"] == 1:
        file.record["reward"] = re.sub(r"(?<!\S)norms(?=: )", "norms-v1", record["reward"])
    return file


class StoredRun(NamedTuple):
    """What a run that resumes keeps, in place of today's defaults."""

    settings: dict[str, Any]
    reserved_prompts: int  # how many of its prompts it holds out
    has_first_judge: bool  # for this run, "norms" is "norms-v1"
    started: datetime
    model: str | None  # the name of its starting model, unless an earlier release stored it


def stored_run(path: Path) -> StoredRun | None:
    if not path.exists():
        return None
    record = _open(path).record
    judges = set(re.findall(r"(?<!\S)(norms|norms-v1): ", record["reward"]))
    return StoredRun(
        settings=record["settings"],
        reserved_prompts=record["reserved_prompts"],
        has_first_judge=judges == {"norms-v1"},
        started=datetime.fromisoformat(record["started"]),
        model=record.get("model"),
    )


class Origin(NamedTuple):
    """How a run began."""

    model: str  # its name, or "" if that is lost
    started: datetime  # the time that its chat templates are given
    reserved_prompts: int


class Checkpoint:
    def __init__(
        self, trainer: Trainer, path: Path, dev_prompts: Sequence[str], origin: Origin
    ) -> None:
        self._trainer, self._path, self._origin = trainer, path, origin
        self._weights, self._processes = trainer.weights, trainer.processes
        self._dev_prompts, source = dev_prompts, self._weights.source
        self._run: dict[str, Any] = {
            "settings": trainer.settings.record(),
            "identity": identity.digests(trainer.policy, trainer.prompts, dev_prompts),
            "config": resuming.config_values(source),
        }
        self.earlier_rewards: list[str] = []  # those that the run had before it was resumed
        own = self._run, identity.frozen_digest(source, ())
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
            **self._run,
            **self._origin._asdict(),
            "started": self._origin.started.isoformat(),
            "reward": self._trainer.rewards.name,
            "earlier_rewards": self.earlier_rewards,
            "history": self._trainer.history,
        }
        tensor_file.write(self._path, tensors, record)

    def save(self) -> None:
        tensors = self.tensors()
        self._processes.on_main(lambda: self.write(tensors))

    def _identity_in_version_1(self, stored: dict[str, str], trained: set[str]) -> dict[str, str]:
        """Return digests as in version 1, which trained only LoRA and stripped the prompts."""
        found = dict(self._run["identity"])
        found["model"] = identity.frozen_digest(self._weights.source, trained)
        for name, texts in (("prompts", self._trainer.prompts), ("dev_prompts", self._dev_prompts)):
            stripped = [x if getattr(x, "messages", None) else x.strip() for x in texts]
            if storage.digest(stripped) == stored.get(name):
                found[name] = stored[name]
        return found

    def _is_its_model(self, trained: set[str]) -> bool:
        """Whether the trainable weights are as the run began, or as it left them in place."""
        given = dict(self._weights.source.named_parameters())
        if any(
            name not in given or self._file.read(f"policy/{name}").shape != given[name].shape
            for name in trained
        ):
            return False

        def matches(part: str, name: str) -> bool:
            stored = self._file.read(f"{part}/{name}")
            return torch.equal(stored, given[name].detach().to("cpu", stored.dtype))

        parts = {key.partition("/")[0] for key in self._file.names} & {
            "reference",
            "policy",
            "best",
        }
        is_new_adapter = self._weights.trainable.adapter is not None
        return is_new_adapter or any(all(matches(x, name) for name in trained) for x in parts)

    def _require_same_run(self, record: dict[str, Any], steps: int) -> None:
        given, names = dict(self._run), self._file.names
        trained = {key.removeprefix("policy/") for key in names if key.startswith("policy/")}
        if record["format_version"] == 1:
            given["identity"] = self._identity_in_version_1(record["identity"], trained)
        resuming.require_same(self._path, record, given)
        if not self._is_its_model(trained):
            raise resuming.refusal(self._path, "pass the model that it was started with")
        if (done := len(record["history"])) > steps:
            raise resuming.refusal(self._path, f"it has made {done} steps, more than steps={steps}")

    def _verify(self, steps: int) -> tuple[list[dict[str, float]], set[str], list[str]]:
        """Return the history, the tensors' names and the earlier rewards.

        A file that is damaged or is another run's is refused.
        """
        if not self._path.exists():
            return [], set(), []
        self._file = _open(self._path)
        record, reward = self._file.record, self._trainer.rewards.name
        if record["format_version"] > 1:
            self._file.verify()
        self._require_same_run(record, steps)
        if record["reward"] != reward:  # a name is too little to refuse on
            warn(f"resuming with the reward {reward}, after {record['reward']}")
            record["earlier_rewards"].append(record["reward"])
        return record["history"], self._file.names, record["earlier_rewards"]

    def _read(self, part: str, name: str) -> Tensor:
        """Return this process's share, in fp32, on the device."""
        shape = [] if part == "step" else self._weights.parameters[name].shape
        whole = self._weights.masters[name].detach().new_empty(shape)
        if self._processes.is_main:
            whole.copy_(self._file.read(f"{part}/{name}"))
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
            state = resuming.adam_state(master, partial(self._read, name=name))
            trainer.optimizer.state[master] = state

    @torch.no_grad()
    def restore(self, steps: int) -> None:
        """Bring a new trainer to the saved state, if there is one."""
        found = self._processes.on_main(lambda: self._verify(steps))
        self._trainer.history, keys, self.earlier_rewards = found
        with uninterrupted():
            for name in self._weights.masters:
                self._load(name, keys)
            self._weights.publish()
        vars(self).pop("_file", None)  # an open file would hold its disk space once replaced
