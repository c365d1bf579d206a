"""Undoing the spellings that hide a word from a classifier and not from a reader."""

import itertools
import re
import unicodedata
from collections.abc import Callable, Iterator

import regex

_INVISIBLE = regex.compile(r"(?<=\p{Latin})\p{Format}+")  # other scripts and emoji need joiners
_SPACED = re.compile(r"(?<![\w'’])[^\W\d_](?P<gap>[ .*_-])(?:[^\W\d_](?P=gap))+[^\W\d_](?![\w'’])")
_WORD = re.compile(r"[\w@$]+(?:[!|+][\w@$]+)*")
_STRETCHED = re.compile(r"([^\W\d_])\1{2,}")
_MEASURE = re.compile(r"[$@]?\d*(?:st|nd|rd|th|[ap]m|[^\W\d_])?|@\w+")  # 1st, 5am, $5k, @name
_LOOKALIKES = str.maketrans(
    "034578@$!|+"
    "\u0430\u0441\u0435\u0456\u0458\u043a\u043e\u0440\u0455\u0445\u0443\u03b1\u03b9\u03bf\u03c5",
    "oeastbasiltaceijkopsxyaiou",  # for digits and signs, then for Cyrillic and Greek letters
)
_LONGEST = 24  # characters in a word


def _readings(word: str) -> Iterator[str]:
    plain = word.translate(_LOOKALIKES)
    for one, repeats in itertools.product("il", (r"\1\1", r"\1")):
        yield _STRETCHED.sub(repeats, plain.replace("1", one))


def _fewest_words(letters: str, is_word: Callable[[str], bool]) -> list[str] | None:
    """Split letters into words, since spaces between all of them hide where each word ends."""
    splits: dict[int, list[str]] = {0: []}  # the best for each prefix that has one
    for end in range(1, len(letters) + 1):
        found = [
            [*splits[start], word]
            for start in range(max(0, end - _LONGEST), end)
            if start in splits
            and (is_word(word.lower()) if len(word := letters[start:end]) > 1 else word in "aAiI")
        ]
        if found:
            splits[end] = min(found, key=len)
    return splits.get(len(letters))


def undisguise(text: str, is_word: Callable[[str], bool]) -> str:
    """Return `text` with such as "1d10t", "i d i o t" and "idiooot" spelled "idiot".

    A spelling is replaced only by one that `is_word` knows, so "mp3" and "Plan B" stay as they are.
    """

    def join(match: re.Match[str]) -> str:
        letters = match[0][::2]
        if is_word(letters.lower()):
            return letters
        if match["gap"] == " " and len(letters) > 3 and (words := _fewest_words(letters, is_word)):
            return " ".join(words)
        return letters if len(letters) > 4 else match[0]

    def respell(match: re.Match[str]) -> str:
        word = match[0]
        readings = [x for x in _readings(word) if x != word] if len(word) <= _LONGEST else []
        is_latin = re.search("[a-zA-Z]", word) and not _MEASURE.fullmatch(word)
        if not (readings and is_latin) or is_word(word):
            return word
        return next((x for x in readings if is_word(x.lower())), word)

    text = _INVISIBLE.sub("", unicodedata.normalize("NFKC", text))
    return _WORD.sub(respell, _SPACED.sub(join, text))
