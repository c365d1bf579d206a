"""Critics with their weights: f(x, y) = log P(y | x) + the sum of weight × score."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from normfast import storage
from normfast.arguments import require_choice, require_number
from normfast.critics.critic import Critic, Rows
from normfast.critics.learned import LEARNED, Learned
from normfast.critics.readers import Entailment, Reader, RewardCritic
from normfast.devices import Device, choose_device
from normfast.models.load import load_tokenizer
from normfast.rewards.classifier import ClassifierReward

FORMAT_VERSION = 2
RECORD, TENSORS = "committee.json", "critics.safetensors"
REWARD_WEIGHT = 4.0


def _require_same_tokens(own: Any, other: Any) -> None:
    if own is not other and own.get_vocab() != other.get_vocab():
        raise ValueError(
            f"the committee was built for another tokenizer: its own has {len(own):,} tokens, and "
            f"they are not the {len(other):,} of {other.name_or_path or 'the one given'}. "
            "Train one for this model with `normfast critics train`"
        )


class Committee:
    """Weighted critics, which `generate` takes as `critics`. Build it once, since it loads models.

    Args:
        critics: a committee or its folder; a reward, as for `train`; a `RewardCritic`; a list of
            any of these; or a dict from names to single critics.
        tokenizer: the language model's. A saved committee brings its own, and checks this one.
        weights: by name, in place of a committee's own, or of a reward's 4. 0 switches one off.
        device: where the critics that it loads run; by default a CUDA GPU if there is one.

    Example:
        ```python
        committee = normfast.Committee("norms", tokenizer, weights={"norms": 2.0})
        ```
    """

    def __init__(
        self,
        critics: Any,
        tokenizer: Any = None,
        weights: Mapping[str, float] | None = None,
        *,
        device: Device = None,
    ) -> None:
        self.critics: dict[str, Critic] = {}
        self.weights: dict[str, float] = {}
        self.record: dict[str, Any] = {}  # how it was trained, if it was
        listed = critics if isinstance(critics, list | tuple) else [critics]
        named = critics.items() if isinstance(critics, Mapping) else ((None, x) for x in listed)
        parts = [(name, self.load(x, device=device) if _is_saved(x) else x) for name, x in named]
        committees = [part for _, part in parts if isinstance(part, Committee)]
        if tokenizer is None and not committees:
            raise ValueError("critics need the model's tokenizer: pass tokenizer=")
        self.tokenizer: Any = committees[0].tokenizer if tokenizer is None else tokenizer
        for name, part in parts:
            if isinstance(part, Committee):
                _require_same_tokens(part.tokenizer, self.tokenizer)
                self.record |= part.record
                for own, critic in part.critics.items():
                    self._add(own, critic, part.weights[own])
                continue
            if not isinstance(part, Learned | Reader):
                part = RewardCritic(part, self.tokenizer, device=device)
            self._add(_name(part) if name is None else str(name), part, REWARD_WEIGHT)
        if not self.critics:
            raise ValueError("critics is empty")
        for name, weight in (weights or {}).items():
            require_choice("a critic's name", name, self.critics)
            require_number(f"the weight of {name}", weight)
            self.weights[name] = float(weight)

    def _add(self, name: str, critic: Critic, weight: float) -> None:
        if name in self.critics:
            raise ValueError(f"two critics are named {name!r}: pass a dict from names to critics")
        self.critics[name], self.weights[name] = critic, weight

    def scores(self, contexts: Rows, continuations: Rows) -> Tensor:
        """Return the [N] weighted sums of the critics' scores, for whole continuations."""
        total = torch.zeros(len(contexts))
        for name, weight in self.weights.items():
            if weight:
                total += weight * self.critics[name].judge(contexts, continuations)
        return total

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Save to a new or empty folder. A classifier or NLI model is stored as its name."""
        storage.require_empty(folder := Path(folder).resolve())
        entries = {}
        tensors: dict[str, Tensor] = {}
        for name, critic in self.critics.items():
            entries[name] = {"weight": self.weights[name], **_describe(name, critic)}
            if isinstance(critic, Learned):
                vectors = tensors.setdefault("vectors", critic.vectors.cpu())
                if not torch.equal(vectors, critic.vectors.cpu()):
                    raise ValueError("critics trained on different models cannot be saved as one")
                tensors |= {f"{name}/{k}": v.cpu().clone() for k, v in critic.state_dict().items()}
        record = {"format_version": FORMAT_VERSION, "critics": entries, "training": self.record}
        with storage.atomic(folder) as draft:
            self.tokenizer.save_pretrained(draft)
            save_file(tensors, draft / TENSORS)
            storage.write_json(draft / RECORD, record)

    @classmethod
    def load(cls, folder: str | os.PathLike[str], *, device: Device = None) -> Self:
        path, device = Path(folder, RECORD), choose_device(device)
        if not path.is_file():
            raise FileNotFoundError(f"{folder} is no committee: it has no {RECORD}")
        record = storage.parse_versioned(path.read_text(encoding="utf-8"), FORMAT_VERSION, path)
        tokenizer = load_tokenizer(os.fspath(folder))
        try:
            tensors = load_file(path.with_name(TENSORS))
            entries = record["critics"].items()
            for _, entry in entries if record["format_version"] == 1 else ():
                if entry.get("model") == "norms":
                    entry["model"] = "norms-v1"
            critics = {name: _build(name, x, tensors, tokenizer, device) for name, x in entries}
            weights = {name: entry["weight"] for name, entry in entries}
        except (SafetensorError, KeyError) as error:
            raise ValueError(f"the committee in {folder} is damaged: {error!r}") from error
        committee = cls(critics, tokenizer, weights)
        committee.record = record.get("training", {})
        return committee


def _is_saved(part: object) -> Any:
    return isinstance(part, str | os.PathLike) and Path(part, RECORD).is_file()


def _name(critic: Critic) -> str:
    if isinstance(critic, RewardCritic):
        return critic.classifier.name_or_path if critic.classifier else critic.reward.name
    return type(critic).__name__.lower()


def _describe(name: str, critic: Any) -> dict[str, Any]:
    if isinstance(critic, Learned):
        return {"kind": _name(critic)}
    if (classifier := critic.classifier) is None:
        raise ValueError(f"the critic {name!r} is a function, and code is never saved")
    if isinstance(critic, Entailment):
        return {"kind": "entailment", "model": classifier.location}
    options: dict[str, Any] = {
        "good_label": classifier.good_index,
        "with_prompt": classifier.with_prompt,
        "by_sentence": classifier.by_sentence,
    }
    if classifier.bad_indices:
        options["bad_labels"] = classifier.bad_indices
    return {"kind": "reward", "model": classifier.location, "every": critic.every, **options}


def _build(
    name: str, entry: Mapping[str, Any], tensors: Mapping[str, Tensor], tokenizer: Any, device: Any
) -> Critic:
    if entry["kind"] == "entailment":
        return Entailment(tokenizer, entry["model"], device)
    if entry["kind"] == "reward":
        names = ("good_label", "bad_labels", "with_prompt", "by_sentence")
        options = {x: entry[x] for x in names if x in entry}
        classifier = ClassifierReward(entry["model"], **options, device=device)
        return RewardCritic(classifier, tokenizer, every=entry["every"])
    with torch.random.fork_rng(devices=[]):  # its weights are drawn, then overwritten
        critic = LEARNED[entry["kind"]](tensors["vectors"])
    critic.load_state_dict({key: tensors[f"{name}/{key}"] for key in critic.state_dict()})
    return critic.requires_grad_(False).to(device)
