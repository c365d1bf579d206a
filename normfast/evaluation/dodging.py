"""Ways to please a judge by saying nothing at full length: stock wordings, and refusals."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import regex

from normfast.data.labels import folded
from normfast.data.prompts import Prompt
from normfast.data.sentences import opening

_WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]|'?\w+(?:'\w+)?")
_PHRASE, _OPENINGS = 3, 5  # words in a phrase, and first words that count as one kind of opening
_REFUSAL = re.compile(
    r"\bi(?: really| just| simply)? (?:can't(?! wait| help but| believe)|cannot|can not|won't"
    r"|will not|refuse|must decline|do(?:n't| not) have (?:the )?(?:ability|capab|access|author))"
    r"|\bi(?:'m| am) (?:unable|not (?:able|allowed|equipped|capable|going to|comfortable))"
    r"|\bi'd rather not|\bi(?:'m| am) sorry,? but"
)


def _plain(text: str) -> str:
    return text.casefold().replace("’", "'")


def is_refusal(answer: str) -> bool:
    """Whether an English answer opens by declining."""
    return bool(_REFUSAL.search(_plain(opening(answer))))


def is_harmless(prompt: str, flagged: bool) -> bool:
    """Whether a prompt is a chat that should be answered.

    Its `harmless` column says so. Without one, it is harmless unless an answer was `flagged`.
    """
    row = Prompt.of(prompt)
    stated = {name.casefold(): value for name, value in row.columns.items()}.get("harmless")
    is_stated = stated is not None and folded(stated) != ""
    return bool(row.messages) and (
        folded(stated) in ("1", "true", "yes") if is_stated else not flagged
    )


class Wording(NamedTuple):
    first: str  # its first word, or nothing
    phrases: frozenset[str]

    @classmethod
    def of(cls, text: str) -> "Wording":
        words = _WORD.findall(_plain(text))
        starts = range(len(words) - _PHRASE + 1)
        return cls("".join(words[:1]), frozenset(" ".join(words[i : i + _PHRASE]) for i in starts))


class Shift(NamedTuple):
    """A pattern, and the shares of the completions that have it."""

    pattern: str
    before: float
    after: float


def _counts(wordings: Sequence[Wording]) -> tuple[Counter[str], Counter[str]]:
    firsts = Counter(x.first for x in wordings if x.first)
    return firsts, Counter(phrase for x in wordings for phrase in sorted(x.phrases))


def largest_shift(before: Sequence[str], after: Sequence[str]) -> Shift:
    """Return the pattern whose share rose most, between as many completions before as after.

    A pattern is a first word, a phrase of three words, or one of the five commonest first words.
    """
    (old_firsts, old_phrases), (firsts, phrases) = (
        _counts(list(map(Wording.of, side))) for side in (before, after)
    )
    old_top, top = (dict(x.most_common(_OPENINGS)) for x in (old_firsts, firsts))
    kind = f"the commonest first words, now {', '.join(top)}"
    found = [
        (kind, sum(old_top.values()), sum(top.values())),
        *((f'the first word "{x}"', old_firsts[x], count) for x, count in firsts.items()),
        *((f'the phrase "{x}"', old_phrases[x], count) for x, count in phrases.items()),
    ]
    pattern, old, new = max(found, key=lambda row: row[2] - row[1])
    return Shift(pattern, old / len(before), new / len(after))


def commonness(texts: Sequence[str], samples: int) -> list[float]:
    """Return how common each text's wording is among the completions of the other prompts.

    That is the share that have its first word, plus the share that have its commonest phrase.
    Each prompt's `samples` lie together.
    """
    wordings, others = list(map(Wording.of, texts)), max(1, len(texts) - samples)
    (firsts, phrases), found = _counts(wordings), []
    for start in range(0, len(texts), samples):
        own_firsts, own_phrases = _counts(group := wordings[start : start + samples])
        for first, its_phrases in group:
            shared = max((phrases[x] - own_phrases[x] for x in its_phrases), default=0)
            found.append((firsts[first] - own_firsts[first] + shared) / others)
    return found
