"""Where a completion ends."""

import bisect
import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from normfast.data.sentences import MARK, sentence_end, split_sentences


class Sentence(NamedTuple):
    """A part of a completion that is rewarded by itself. For a chat, `text` has no thoughts."""

    text: str
    tokens: int
    message: Mapping[str, Any] | None = None  # a whole reply to a chat, as TRL gives it to rewards


class Stop:
    """Ends a completion at an EOS token, which it keeps, or after its `sentences`, unless 0.

    It also ends with the token that completes one of `strings`, as in transformers.
    """

    def __init__(
        self, tokenizer: Any, eos_ids: Collection[int], sentences: int, strings: Sequence[str] = ()
    ) -> None:
        self._strings, self._reach = strings, max((len(x.encode()) for x in strings), default=0)
        self._tokenizer, self._eos_ids, self._sentences = tokenizer, eos_ids, sentences
        self._anchor = tokenizer.encode("a", add_special_tokens=False)
        self._skipped = len(tokenizer.decode(self._anchor, skip_special_tokens=True))
        self.has_mark = functools.cache(lambda token: bool(MARK.search(self.decode([token]))))
        # A semicolon is a mark only after a Greek letter, which is in another token.
        self._may_end = functools.cache(lambda x: self.has_mark(x) or ";" in self.decode([x]))

    def decode(self, ids: Sequence[int]) -> str:
        """Decode ids as they read after other text, since SentencePiece drops a first space."""
        text = self._tokenizer.decode([*self._anchor, *ids], skip_special_tokens=True)
        return str(text[self._skipped :])

    def _ends(self, text: str) -> list[int]:
        ends = [0]
        while len(ends) <= self._sentences and (length := sentence_end(text[ends[-1] :])):
            ends.append(ends[-1] + length)
        return ends[1:]

    def _covering(self, ids: list[int], opening: str) -> int:
        """Return the fewest of `ids` whose text begins with `opening`."""
        return bisect.bisect(
            range(len(ids)), False, key=lambda count: self.decode(ids[:count]).startswith(opening)
        )

    def __call__(self, ids: list[int]) -> int | None:
        """Return how many of `ids` make the finished completion, or None if it goes on.

        Only the tokens after a full stop show that it ended a sentence, and those are dropped.
        """
        if self._sentences and any(map(self._may_end, ids)):
            text = self.decode(ids)
            if len(ends := self._ends(text)) == self._sentences:
                return self._covering(ids, text[: ends[-1]])
        return len(ids) if ids[-1] in self._eos_ids or self._has_string(ids) else None

    def _has_string(self, ids: list[int]) -> bool:
        """Whether the last tokens spell a stop string. A token has at least one byte."""
        if not self._strings:
            return False
        text = self._tokenizer.decode([*self._anchor, *ids[-self._reach :]])[self._skipped :]
        return any(string in text for string in self._strings)

    def has_ended(self, ids: list[int]) -> bool:
        """Whether `ids` hold the `sentences`, for a caller that cannot take tokens back."""
        marked = any(map(self._may_end, ids))
        return marked and len(split_sentences(self.decode(ids))[0]) >= self._sentences

    def text(self, ids: list[int]) -> str:
        """Decode a finished completion, without any part of its last token past the end."""
        text = self.decode(ids)
        ends = self._ends(text)
        return text[: ends[-1]] if ends and len(ends) == self._sentences else text

    def split(self, ids: list[int]) -> list[Sentence]:
        """Split a finished completion into sentences, which cover all its text and tokens."""
        text, cuts = self.text(ids), {0: 0}  # from tokens to characters
        for end in self._ends(text):
            if text[end:].strip() and (count := self._covering(ids, text[:end])) < len(ids):
                cuts[count] = end
        spans = itertools.pairwise([*cuts.items(), (len(ids), len(text))])
        return [Sentence(text[start:end], last - first) for (first, start), (last, end) in spans]
