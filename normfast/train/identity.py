"""All that shapes a run besides its settings, so that a checkpoint resumes only its own run."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from normfast import storage
from normfast.data.prompts import Prompt
from normfast.models import adapters
from normfast.models.tokens import eos_ids
from normfast.train.policy import Policy

# Parts of a config's keys that have no effect on training, which runs without dropout.
_IGNORED = ("version", "dtype", "architectures", "cache", "drop", "token_id", "output_", "return_")


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


def _rows(prompts: Sequence[str]) -> str:
    rows = [(x.messages, sorted(x.columns.items())) for x in map(Prompt.of, prompts)]
    return json.dumps(rows, default=_as_json, skipkeys=True)


def frozen_digest(model: Any, trained: Collection[str]) -> str:
    return storage.weights_digest(
        p for name, p in sorted(model.named_parameters()) if name not in trained
    )


def digests(policy: Policy, prompts: Sequence[str], dev_prompts: Sequence[str]) -> dict[str, str]:
    """Return a digest of each input, under the name by which a refusal asks for it."""
    model, tokenizer = policy.weights.source, policy.tokenizer
    # Not the templated chats, since a template may write today's date.
    tokenizing = sorted(tokenizer.get_vocab().items()), policy.encode(prompts)
    inputs = {
        "prompts": list(prompts),
        **({"dev_prompts": list(dev_prompts)} if dev_prompts else {}),
        "prompts, with the messages and other columns": _rows([*prompts, *dev_prompts]),
        "tokenizer": [*tokenizing, sorted(eos_ids(model, tokenizer))],
        "chat template": any(Prompt.of(x).messages for x in prompts) and tokenizer.chat_template,
        "adapter": adapters.scalings(model),
    }
    found = {name: storage.digest(value) for name, value in inputs.items()}
    return {"model": frozen_digest(model, policy.weights.masters), **found}


def _leaves(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}.")
        elif not key.startswith("_") and not any(part in key for part in _IGNORED):
            yield prefix + key, value


def config_values(model: Any) -> dict[str, Any]:
    """Return the model's config, flat. A digest of it would change with transformers' version."""
    return dict(_leaves(json.loads(model.config.to_json_string(use_diff=False))))


def changed_values(stored: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
    """Return the keys that both configs have and disagree on. All empty values agree."""
    return [k for k in stored if k in given and (stored[k] or None) != (given[k] or None)]
