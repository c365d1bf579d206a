"""All that shapes a run besides its settings, so that a checkpoint resumes only its own run."""

import json
from collections.abc import Collection, Sequence
from typing import Any

from normfast import storage
from normfast.data.prompts import Prompt
from normfast.models import adapters
from normfast.models.tokens import eos_ids
from normfast.train.policy import Policy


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
    return {"model": frozen_digest(model, policy.weights.trainable.names), **found}
