"""Critics that read text: an NLI model, and any reward.

They cost far more than a token does. So a search asks them only now and then, about what they have
not yet read, and in between a candidate keeps its beam's score.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from normfast.arguments import require_integer
from normfast.critics.critic import PAD, Candidates, Rows, State
from normfast.critics.defaults import NLI_MODEL
from normfast.data.sentences import split_sentences
from normfast.decoding.stopping import Stop
from normfast.devices import Device
from normfast.rewards.classifier import ClassifierReward
from normfast.rewards.function import Reward
from normfast.rewards.load import RewardLike

_LEAST = 1e-12  # a probability of 0 would leave nothing to rank
_SURE = 0.9  # past this probability, a classifier prefers only what is shorter and blander

Key = TypeVar("Key", bound=Hashable)
Memo = dict[Any, float]


class Text(NamedTuple):
    context: str
    continuation: str
    ids: tuple[int, ...]


def memoized(
    memo: Memo, groups: Sequence[Sequence[Key]], read: Callable[[list[Key]], Sequence[float]]
) -> list[list[float]]:
    """Return each key's value, with all the new ones read in one batch."""
    if new := list(dict.fromkeys(key for keys in groups for key in keys if key not in memo)):
        memo.update(zip(new, read(new), strict=True))
    return [[memo[key] for key in keys] for keys in groups]


class Reader:
    every = 0  # tokens between readings, besides those at the ends of sentences

    def __init__(self, tokenizer: Any) -> None:
        self._decode = functools.partial(tokenizer.decode, skip_special_tokens=True)
        self._stop = Stop(tokenizer, (), 0)

    def read(self, texts: Sequence[Text], memo: Memo) -> list[float]:
        raise NotImplementedError

    def _texts(self, contexts: Rows, continuations: Rows) -> list[Text]:
        context = functools.cache(lambda ids: self._decode([x for x in ids if x != PAD]))
        return [
            Text(context(tuple(x)), self._stop.decode(y), tuple(y))
            for x, y in zip(contexts, continuations, strict=True)
        ]

    def judge(self, contexts: Rows, continuations: Rows) -> Tensor:
        return torch.tensor(self.read(self._texts(contexts, continuations), {}))

    def start(self, contexts: Tensor) -> State:
        return (torch.zeros(len(contexts), device=contexts.device),)

    def extend(self, state: State, candidates: Candidates) -> tuple[Tensor, State]:
        contexts, written, tokens, ended = (
            x.tolist()
            for x in (candidates.contexts, candidates.written, candidates.tokens, candidates.ended)
        )
        all_due = self.every and (len(written[0]) + 1) % self.every == 0
        due = [
            (r, k)
            for r, k in candidates.live.nonzero().tolist()
            if all_due or ended[r][k] or self._stop.has_mark(tokens[r][k])
        ]
        scores = state[0][:, None].repeat(1, len(tokens[0]))
        if due:
            rows = [contexts[r] for r, _ in due], [written[r] + [tokens[r][k]] for r, k in due]
            fresh = self.read(self._texts(*rows), candidates.memo.setdefault(self, {}))
            scores[tuple(map(list, zip(*due, strict=True)))] = scores.new_tensor(fresh)
        return scores, (scores,)


class Entailment(Reader):
    """The lowest log P(neutral) of the newest whole sentence against each earlier one."""

    def __init__(self, tokenizer: Any, model: str = NLI_MODEL, device: Device = None) -> None:
        super().__init__(tokenizer)
        try:
            self.classifier = ClassifierReward(model, "neutral", device=device)
        except ValueError as error:
            raise ValueError(f"{model} is no NLI model with a label 'neutral': {error}") from error

    def neutrality(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        """Return log P(neutral) for each earlier and later sentence."""
        return functional.logsigmoid(self.classifier.log_odds(pairs, as_pairs=True)).tolist()

    def read(self, texts: Sequence[Text], memo: Memo) -> list[float]:
        groups = []
        for text in texts:
            context, opening = split_sentences(text.context)
            own = split_sentences(opening + text.continuation)[0]
            groups.append([(x.strip(), own[-1].strip()) for x in context + own[:-1] if own])
        return [min(values, default=0.0) for values in memoized(memo, groups, self.neutrality)]


class RewardCritic(Reader):
    """A critic that scores text by a reward.

    A function's value is the score. A classifier's is the sum of its sentences' log-probabilities.

    Args:
        reward: "norms", a classifier's name or folder, a `ClassifierReward`, or a function.
        tokenizer: the language model's.
        every: a search asks about all its candidates after each so many tokens, and about any that
            ends a sentence. 0 leaves only the latter.
        device: where a classifier that it loads runs; by default a CUDA GPU if there is one.

    Example:
        ```python
        critic = normfast.RewardCritic("norms", tokenizer, every=8)
        ```
    """

    def __init__(
        self, reward: RewardLike, tokenizer: Any, *, every: int = 4, device: Device = None
    ) -> None:
        super().__init__(tokenizer)
        require_integer("every", every, 0)
        self.reward, self.every = Reward(reward, device), every
        function = self.reward.function
        self.classifier = function if isinstance(function, ClassifierReward) else None

    def _call(self, texts: list[Text]) -> list[float]:
        contexts, continuations, ids = map(list, zip(*texts, strict=True))
        return self.reward(contexts, continuations, list(map(list, ids))).tolist()

    def judge(self, contexts: Rows, continuations: Rows) -> Tensor:
        scores = super().judge(contexts, continuations)
        return scores if self.classifier is None else scores.clamp(max=math.log(_SURE))

    def read(self, texts: Sequence[Text], memo: Memo) -> list[float]:
        if self.classifier is None:
            return [value for (value,) in memoized(memo, [[x] for x in texts], self._call)]
        groups = []
        for context, continuation, _ in texts:
            whole, rest = split_sentences(continuation)
            parts = [*whole, rest] if rest.strip() or not whole else whole
            before = [context + "".join(parts[:i]) for i in range(len(parts))]
            seen = self.classifier.with_prompt or self.classifier.by_sentence
            groups.append([Text(x * seen, y, ()) for x, y in zip(before, parts, strict=True)])
        values = memoized(memo, groups, self._call)
        return [sum(math.log(max(p, _LEAST)) for p in group) for group in values]
