"""All that a run needs to go on, in one safetensors file, so that one rename commits it.

Tensors are named `<part>/<parameter>`, for the parts `policy`, `reference` and Adam's `step`,
`exp_avg` and `exp_avg_sq`. The header's `normfast` entry is JSON.
"""

import hashlib
import json
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from normfast import storage
from normfast.settings import Settings
from normfast.train.policy import Policy
from normfast.train.trainer import Trainer

FORMAT_VERSION = 1
_MOMENTS = ("step", "exp_avg", "exp_avg_sq")


def _frozen_digest(policy: Policy) -> str:
    """Tells models apart by a few values from each tensor that training leaves alone."""
    digest = hashlib.sha256()
    for name, parameter in sorted(policy.model.named_parameters()):
        if name not in policy.parameters:
            spread = torch.arange(64, device=parameter.device) * parameter.numel() // 64
            digest.update(parameter.detach().take(spread).cpu().numpy().astype("<f4").tobytes())
    return digest.hexdigest()


def _identity(trainer: Trainer) -> dict[str, str]:
    return {
        "model": _frozen_digest(trainer.policy),
        "prompts": hashlib.sha256(json.dumps(list(trainer.prompts)).encode()).hexdigest(),
    }


def save(trainer: Trainer, path: Path) -> None:
    policy, tensors = trainer.policy, {}
    for name, parameter in policy.parameters.items():
        parts = {"policy": policy.weights[name], "reference": policy.reference[name]}
        for part, tensor in (parts | trainer.optimizer.state.get(parameter, {})).items():
            tensors[f"{part}/{name}"] = tensor.contiguous()
    record = {
        "format_version": FORMAT_VERSION,
        "settings": asdict(trainer.settings),
        "identity": _identity(trainer),
        "reward": trainer.reward.name,
        "history": trainer.history,
    }
    with storage.atomic(path) as draft:
        save_file(tensors, draft, metadata={"normfast": json.dumps(record)})


def _require_same_run(trainer: Trainer, record: dict[str, Any], steps: int, path: Path) -> None:
    refusal = f"cannot resume {path.parent.parent}"
    for name, saved in asdict(Settings(**record["settings"])).items():
        if (given := getattr(trainer.settings, name)) != saved:
            raise ValueError(f"{refusal}: it was run with {name}={saved!r}, not {given!r}")
    for name, digest in _identity(trainer).items():
        if record["identity"][name] != digest:
            raise ValueError(f"{refusal}: pass the {name} that it was started with")
    if (done := len(record["history"])) > steps:
        raise ValueError(f"{refusal}: it has made {done} steps, more than steps={steps}")
    if record["reward"] != trainer.reward.name:  # a name is too little to refuse on
        message = f"resuming with the reward {trainer.reward.name}, after {record['reward']}"
        warnings.warn(message, stacklevel=2)


def restore(trainer: Trainer, path: Path, steps: int) -> None:
    """Bring a new trainer to the saved state, if it is of the same run and not past `steps`."""
    try:
        with safe_open(path, "pt") as file:
            header = (file.metadata() or {}).get("normfast", "")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    record = storage.parse_versioned(header, FORMAT_VERSION, path)
    _require_same_run(trainer, record, steps, path)

    policy = trainer.policy
    for name, parameter in policy.parameters.items():
        policy.weights[name].copy_(tensors[f"policy/{name}"])
        policy.reference[name].copy_(tensors[f"reference/{name}"])
        if f"step/{name}" in tensors:
            step, *moments = (tensors[f"{part}/{name}"] for part in _MOMENTS)
            state = [step.clone(), *(torch.empty_like(parameter).copy_(m) for m in moments)]
            trainer.optimizer.state[parameter] = dict(zip(_MOMENTS, state, strict=True))
    trainer.history = record["history"]
