"""What a run that resumes takes from its checkpoint, where the same call would now mean another."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from normfast.models.quantized_layers import quantized_bits
from normfast.rewards.classifier import ClassifierReward
from normfast.train.checkpoint import StoredRun
from normfast.train.run_folder import RunFolder


def with_first_judge(reward: Any) -> Any:
    """Return the rewards with "norms-v1" for each "norms", whether named or loaded."""
    if isinstance(reward, Mapping):
        return {name: with_first_judge(part) for name, part in reward.items()}
    if isinstance(reward, list | tuple):
        return list(map(with_first_judge, reward))
    if type(reward) is ClassifierReward and reward.name_or_path == "norms":
        model, bits = reward.model, quantized_bits(reward.model)
        return ClassifierReward(
            "norms-v1",
            reward.good_index,
            bad_labels=reward.bad_indices,
            with_prompt=reward.with_prompt,
            device=model.device,
            dtype=f"int{bits}" if bits else str(model.dtype).removeprefix("torch."),
        )
    return "norms-v1" if isinstance(reward, str) and reward == "norms" else reward


def starting_model(given: str, stored: StoredRun, folder: RunFolder) -> str:
    """Return the name of the model that the run began with, or "" if that is lost.

    The `given` model may be the run's latest, so it counts only if the first name is of no use.
    """
    first = folder.reported("model") if stored.model is None else stored.model
    names = [x for x in (first, given) if x and not folder.holds(x)]
    moved = [x for x in names[:-1] if Path(x).is_absolute() and not Path(x).exists()]
    return next((x for x in names if x not in moved), "")
