"""A reward model as TRL uses one: its first logit, for a prompt and its completion together."""

from collections.abc import Sequence
from typing import Any

from normfast.data.chats import with_reply
from normfast.models.adapters import unwrapped
from normfast.models.load import load_tokenizer, name_of
from normfast.models.templates import conversation_text
from normfast.rewards.batching import class_logits
from normfast.rewards.classifier import context_length


class RewardModel:
    """Chats go through the reward model's own template. Too long a text loses its start."""

    def __init__(self, model: Any, tokenizer: Any = None) -> None:
        if tokenizer is None and not model.name_or_path:
            raise ValueError(
                f"the reward model {name_of(model)} was not loaded from a hub name or a folder, "
                "so its tokenizer cannot be found: save both, and pass that folder"
            )
        self.model, self.__name__ = model, name_of(model)
        self.tokenizer = load_tokenizer(model.name_or_path) if tokenizer is None else tokenizer
        self.tokenizer.truncation_side = "left"
        self._limit = context_length(unwrapped(model), self.tokenizer)

    def _text(self, prompt: Any, completion: Any) -> str:
        if isinstance(prompt, str):
            return str(prompt + completion)
        if not self.tokenizer.chat_template:
            raise ValueError(f"the prompts are chats, and {self.__name__} has no chat template")
        reply, *later = completion
        return conversation_text(self.tokenizer, [*with_reply(prompt, reply), *later])

    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any]) -> list[float]:
        options = {"add_special_tokens": False, "truncation": True, "max_length": self._limit}
        texts = (self._text(x, y) for x, y in zip(prompts, completions, strict=True))
        return class_logits(self.model, [self.tokenizer(x, **options) for x in texts])[
            :, 0
        ].tolist()
