"""Where a completion ends."""

import bisect
import functools
import itertools
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import regex

_MARKS = r"\p{Sentence_Terminal}…"
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}]"  # these scripts put no space between sentences
_MARK = regex.compile(f"[{_MARKS}\u037e\ufffd]")  # the last is part of a character
_CANDIDATE = regex.compile(
    rf"(?P<marks>[{_MARKS}]+|(?<=\p{{Greek}})[;\u037e])"  # the latter is Greek's question mark
    r"""(?P<closers>["'”’»\p{Close_Punctuation}]*)(?P<gap>\s*)"""
)
# Marks that need no space after them: any but Latin's, and those too within such a script.
_NEEDS_NO_GAP = regex.compile(
    rf"[^.!?…;\uff0e]|(?<={_UNSPACED})(?:[!?]|[.\uff0e](?={_UNSPACED}))|(?<=\D)\uff0e"
)
_QUOTES = ("“”", "「」", "『』")
_LAST_WORD = re.compile(r"(?:[^\W\d_]\.)*[^\W_]*$")
# These lead into what follows them.
_TITLE = re.compile(r"(?i:mrs?|dr|prof|vs|e\.g|i\.e)|Ms|St|Mt|Rev|Gen|Sen|Rep|Gov|Lt|Col|Capt|Sgt")
# These are often followed by a name, and end a sentence only before a word that plainly opens one.
_INITIALS = re.compile(r"(?:[A-Z]\.)+[A-Z]|[A-HJ-Z]")
_OPENER = re.compile(r"(?:He|She|It|We|They|The|This|There|Then|But|His|Her|I|You)[\s,']")
# These end a sentence unless it plainly goes on, in lower case or with a number.
_ABBREVIATION = re.compile(
    r"(?i:[ap]\.m|etc|inc|ltd|corp|co|jr|sr|ave|no|jan|feb|aug|sept?|oct|nov|dec|approx|lbs?|oz|ft)"
)
_MAY_GO_ON = re.compile(r"(?:\d|(?<![\w'’])[^\W\d_])\.$")


def _ends_before_space(text: str, candidate: Any) -> bool:
    before, after = text[: candidate.start()], text[candidate.end() :]
    marks, closers = candidate["marks"], candidate["closers"]
    bare_stop = marks == "." and not closers
    word = _LAST_WORD.findall(before[-24:])[0] if bare_stop else ""
    if "\n" in candidate["gap"] or (marks[-1] not in ".!?…" and not closers):
        return True
    if _TITLE.fullmatch(word):
        return False
    if _INITIALS.fullmatch(word):
        return bool(_OPENER.match(after))
    if not bare_stop or _ABBREVIATION.fullmatch(word):  # "Stop!" he said.
        return bool(after) and not (after[0].islower() or after[0].isdigit())
    return True


def _ends_without_space(text: str, candidate: Any) -> bool:
    after = text[candidate.end() :]
    if not after.strip("\ufffd"):  # a character that is not yet whole may be a closing quote
        return False
    if candidate["closers"] and after.startswith(("と", "っ")):  # Japanese for "..., he said"
        return False
    return any(_NEEDS_NO_GAP.match(text, i) for i in range(*candidate.span("marks")))


def sentence_end(text: str) -> int | None:
    """Return the first sentence's length, or None until later text shows that it has ended."""
    for candidate in _CANDIDATE.finditer(text):
        has_ended = _ends_before_space if candidate["gap"] else _ends_without_space
        if any(map(str.isalpha, text[: candidate.start()])) and has_ended(text, candidate):
            return int(candidate.start("gap"))
    return None


def split_sentences(text: str) -> tuple[list[str], str]:
    """Return the sentences that have ended, and the rest. Together they are all of `text`.

    A final mark ends one with nothing after it, unless a number, initials or a quotation may go on.
    """
    sentences = []
    while length := sentence_end(text):
        sentences.append(text[:length])
        text = text[length:]
    quoting = text.count('"') % 2 or any(text.count(x[0]) > text.count(x[1]) for x in _QUOTES)
    if not quoting and not _MAY_GO_ON.search(text) and sentence_end(f"{text} The ") == len(text):
        return [*sentences, text], ""
    return sentences, text


class Sentence(NamedTuple):
    text: str
    tokens: int


class Stop:
    """Ends a completion at an EOS token, which it keeps, or after its `sentences`, unless 0."""

    def __init__(self, tokenizer: Any, eos_ids: Collection[int], sentences: int) -> None:
        self._tokenizer, self._eos_ids, self._sentences = tokenizer, eos_ids, sentences
        self._anchor = tokenizer.encode("a", add_special_tokens=False)
        self._skipped = len(tokenizer.decode(self._anchor, skip_special_tokens=True))
        self.has_mark = functools.cache(lambda token: bool(_MARK.search(self.decode([token]))))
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
        return len(ids) if ids[-1] in self._eos_ids else None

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
